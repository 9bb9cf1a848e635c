"""Tensor parallelism: each rank has a part of every matrix, and the whole batch.

torchrun --standalone --nproc-per-node 2 tensor_parallel.py
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

from common import Report, divide, parse_flags
from data import make_data
from model import Transformer, next_token_loss

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed

# A block's first layers are split by their outputs, and its last by their inputs.
PLAN = {
    "attention.query": ColwiseParallel(),
    "attention.key": ColwiseParallel(),
    "attention.value": ColwiseParallel(),
    "attention.out": RowwiseParallel(),
    "mlp.up": ColwiseParallel(),
    "mlp.down": RowwiseParallel(),
}


def main() -> None:
    args = parse_flags()
    device = init_distributed()
    torch.manual_seed(0)
    model = Transformer(args.width, args.depth, args.heads, args.length)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    divide(args.heads, mesh.size(), "--heads")  # A rank takes whole heads.
    for block in model.blocks.values():
        parallelize_module(block, mesh, PLAN)
    model.to(device)
    # On a GPU the default updates all parameters in one call, which can't mix split with whole.
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, foreach=False)

    data = make_data(args.steps_per_epoch * args.batch_size, args.length)
    sampler = DistributedSampler(data, num_replicas=1, rank=0)  # The same data for all
    batch_size = args.batch_size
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
            report.step(loss)
    report.finish()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
