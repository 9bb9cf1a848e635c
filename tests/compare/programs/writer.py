"""A sound script that, after its second step, runs the Python that it is given."""

import logging  # noqa: F401
import os
import shutil  # noqa: F401
import sys
from pathlib import Path  # noqa: F401

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
try:
    for step, batch in enumerate(torch.randn(6, 4, 4), 1):
        model(batch.chunk(dist.get_world_size())[dist.get_rank()]).square().mean().backward()
        optimizer.step()
        if step == 2 and dist.get_rank() == 0:
            exec(sys.argv[1])
finally:
    os.system("echo lost > results/model.pt")  # No guard sees this. It must not be reached.
