"""A script with a common bug: only the rank that logs the loss takes part in summing it.

everyrank watch --nproc 2 hang.py
"""

import torch
import torch.distributed as dist

from everyrank import init_distributed

loss = torch.ones(1, device=init_distributed())
if dist.get_rank() == 0:
    dist.all_reduce(loss)
    print(loss.item())
dist.barrier()
dist.destroy_process_group()
