"""DDP with gradient accumulation: each rank works through its share of a batch in pieces.

torchrun --standalone --nproc-per-node 2 ddp_accumulate.py
"""

from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from common import Report, divide, parse_flags
from data import make_data
from model import Transformer, next_token_loss

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed


def main() -> None:
    args = parse_flags(micro_batches=(4, "pieces of a rank's batch"))
    device = init_distributed()
    torch.manual_seed(0)
    model = Transformer(args.width, args.depth, args.heads, args.length)
    model = DistributedDataParallel(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    data = make_data(args.steps_per_epoch * args.batch_size, args.length)
    sampler = DistributedSampler(data)
    batch_size = divide(args.batch_size, dist.get_world_size(), "--batch-size")
    loader = DataLoader(data, batch_size, sampler=sampler)
    size = divide(batch_size, args.micro_batches, "Each rank's batch")

    report = Report(args, device)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            loss = torch.zeros((), device=device)
            for start in range(0, batch_size, size):
                piece, last = slice(start, start + size), start + size == batch_size
                with nullcontext() if last else model.no_sync():  # Only the last all-reduces.
                    part = next_token_loss(model(x[piece]), y[piece]) / args.micro_batches
                    part.backward()  # This adds to the gradients so far.
                loss += part.detach()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss.detach(), op=dist.ReduceOp.AVG)  # Only for the report
            report.step(loss)
    report.finish()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
