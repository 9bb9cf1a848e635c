"""DDP with a sharded optimizer, ZeRO's stage 1: each rank keeps a share of Adam's state.

torchrun --standalone --nproc-per-node 2 ddp_zero.py
"""

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from common import Report, divide, parse_flags, say
from data import make_data
from model import Transformer, next_token_loss

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed


def main() -> None:
    args = parse_flags()
    device = init_distributed()
    torch.manual_seed(0)
    model = Transformer(args.width, args.depth, args.heads, args.length)
    model = DistributedDataParallel(model.to(device))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=args.lr)

    data = make_data(args.steps_per_epoch * args.batch_size, args.length)
    sampler = DistributedSampler(data)
    batch_size = divide(args.batch_size, dist.get_world_size(), "--batch-size")
    loader = DataLoader(data, batch_size, sampler=sampler)

    report = Report(args, device)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            loss = next_token_loss(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss.detach(), op=dist.ReduceOp.AVG)  # Only for the report
            report.step(loss)
    report.finish()

    weights = sum(parameter.nbytes for parameter in model.parameters())
    state = sum(t.nbytes for each in optimizer.optim.state.values() for t in each.values())
    say(f"Adam's state on rank 0: {state / weights:.1f} times the size of the weights")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
