"""A user's script, in a project that has a copy of ``accelerator.py`` and no everyrank."""

import os
import sys

sys.modules["everyrank"] = None  # Importing it is now an error.

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from accelerator import current_device, init_distributed  # noqa: E402

device = init_distributed()
torch.manual_seed(dist.get_rank())
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
model(torch.full((1,), dist.get_rank() + 1.0, device=current_device())).backward()
place = f"rank {dist.get_rank()} of {dist.get_world_size()}"
os.write(1, f"{place} on {device}: gradient {model.module.weight.grad.item():g}\n".encode())
dist.barrier()
dist.destroy_process_group()
