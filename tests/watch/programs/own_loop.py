"""A script for torchrun that records its own loop, with a group that it makes inside the block."""

import json
import threading
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from everyrank import record, span


def dawdle():
    time.sleep(0.06)


with record() as timeline:
    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), DistributedDataParallel(torch.nn.Linear(4, 4))
    for _ in range(25):
        with span("step"):
            if rank == 1:
                dawdle()
            model(torch.ones(4)).sum().backward()
    dist.destroy_process_group()

report = {
    "steps": [len(timeline.collectives("all_reduce", rank=r, during="step")) for r in range(2)],
    "summary": timeline.summary(),
    "threads": [thread.name for thread in threading.enumerate()],
}
print(json.dumps(report))
