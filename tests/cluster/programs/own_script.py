"""A script as people write it for torchrun and for Slurm. It knows nothing of everyrank."""

import os
import sys
import time

import torch
import torch.distributed as dist

if "RANK" not in os.environ:
    os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
for step in range(40):
    time.sleep(0.08 * (rank == 1))
    model(torch.ones(4)).sum().backward()
    if "--fault" in sys.argv:  # noqa: SIM102
        if rank == 0 and step == 30:
            dist.barrier()
    if "--wait" in sys.argv and step == 30:
        print("waiting")
        while not os.path.exists("go"):
            time.sleep(0.1)
dist.destroy_process_group()
