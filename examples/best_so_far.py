"""A script with a bug. It hangs or aborts as soon as its ranks disagree on what is best.

torchrun --nproc-per-node 2 best_so_far.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
model = DistributedDataParallel(torch.nn.Linear(8, 1))
best = float("inf")
for _ in range(20):
    loss = model(torch.randn(4, 8)).square().mean()
    loss.backward()
    if loss.item() < best:
        best = loss.item()
        dist.barrier()  # Wait while rank 0 saves.
dist.destroy_process_group()
