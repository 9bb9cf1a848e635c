"""One rank of a job of three. Writes what each case gave to FOLDER/RANK.json, then fails."""

import faulthandler
import json
import os
import random
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from everyrank import current_device, init_distributed, launch, record

faulthandler.dump_traceback_later(110, exit=True)  # Should a case hang, show which.
me = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
seen = {}
notes = []


def case(function):
    try:
        seen[function.__name__] = function()
    except Exception as error:
        seen[function.__name__] = {
            "type": type(error).__name__,
            "text": str(error),
            "rank": getattr(error, "rank", None),
            "culprits": getattr(error, "culprits", None),
        }


@dataclass
class Point:
    x: int

    @dataclass
    class Inner:
        y: int


def total():
    value = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(value)
    return value.item()


@case
def results():
    return launch(lambda: [dist.get_rank(), total(), str(current_device())], world_size=3)


@case
def starts_nothing():
    return launch(os.getpid, world_size=3)[me] == os.getpid() and not dist.is_initialized()


@case
def fewer_ranks():
    inside = launch(lambda: [total(), os.environ["WORLD_SIZE"]])
    return [inside, launch(total, world_size=1), os.environ["WORLD_SIZE"]]


@case
def too_many_ranks():
    return launch(total, world_size=4)


@case
def group_made_again():
    def again():
        dist.barrier()
        dist.destroy_process_group()
        init_distributed()
        return total()

    return [launch(again), launch(total, world_size=3)]


@case
def copies():
    def change(tensor):
        notes.append("changed")
        return tensor.detach().add_(1).item()

    tensor = torch.ones(1, requires_grad=True) * 2  # Not a leaf, so deepcopy refuses it.
    return [launch(change, tensor, world_size=3), tensor.item(), notes]


@case
def same_arguments():
    return launch(lambda value: value, f"from rank {me}", world_size=3)


@case
def random_state():
    def draw():
        return [random.random(), np.random.rand(), torch.rand(1).item()]

    def seed():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)

    seed()
    expected = draw()
    seed()
    return {"ranks": launch(draw, world_size=3), "kept": draw() == expected}


@case
def classes():
    def gather(point):
        everyone = [None] * 3
        dist.all_gather_object(everyone, Point(point.x + dist.get_rank()))
        return everyone, Point.Inner(1)

    expected = [Point(5), Point(6), Point(7)], Point.Inner(1)
    return launch(gather, Point(5), world_size=3) == [expected] * 3


@case
def unpicklable():
    return launch(lambda lock: None, threading.Lock())


@case
def shards():
    return launch(lambda: fully_shard(torch.nn.Linear(2, 4)).state_dict(), world_size=3)


@case
def own_bit_generator():
    np.random.set_bit_generator(bits := np.random.PCG64(0))
    launch(lambda: np.random.set_bit_generator(np.random.Philox()), world_size=3)
    return np.random.get_bit_generator() is bits


@case
def failure_while_peer_waits():
    def train():
        torch.kept_alive = dist.group.WORLD
        model = DistributedDataParallel(torch.nn.Linear(1, 1))
        if dist.get_rank() == 1:
            raise KeyError("no such batch")
        model(torch.ones(1)).backward()

    return launch(train)


@case
def failure_while_peer_waits_in_a_subgroup():
    def train():
        model = DistributedDataParallel(torch.nn.Linear(1, 1), process_group=dist.new_group())
        if dist.get_rank() == 0:
            raise KeyError("no such batch")
        model(torch.ones(1)).backward()

    return launch(train)


@case
def default_group_of_lazy_imports():
    return list(torch.distributed.nn.functional.all_reduce.__defaults__[1:])


@case
def times_out():
    return launch(lambda: time.sleep(1.5 * dist.get_rank()), timeout=1)


@case
def failure_after_cleanup():
    def tidy():
        try:
            if dist.get_rank() == 2:
                raise KeyError("the cause")
            total()
        finally:
            if dist.get_rank() == 2:
                dist.destroy_process_group()
                time.sleep(0.2)

    return launch(tidy, world_size=3)


@case
def exits():
    return launch(lambda: dist.get_rank() and sys.exit(0))


def metric_on_rank_0():
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    for _ in range(3):
        model(torch.ones(1)).backward()
        if dist.get_rank() == 0:
            total()


@case
def mismatch():
    return launch(metric_on_rank_0)


@case
def deadlock():
    return launch(lambda: dist.recv(torch.ones(1), (dist.get_rank() + 1) % 3), world_size=3)


@case
def never_matched():
    return launch(lambda: dist.get_rank() and bool(dist.barrier(async_op=True)))


@case
def unexplained():
    return launch(lambda: dist.all_reduce(torch.ones([2, (1, 2)][dist.get_rank()])), explain=False)


@case
def summary():
    def slow():
        for _ in range(30):
            time.sleep(0.08 * dist.get_rank())
            total()

    with record() as timeline:
        launch(slow)
    return timeline.summary()


@case
def keeps_the_exception_hook():
    before = sys.excepthook
    launch(total, world_size=3)
    return sys.excepthook is before


@case
def after_failures():
    return launch(total, world_size=3)


@case
def own_group():
    device = init_distributed()
    return [str(device), dist.get_rank(), total(), launch(total, world_size=3), total()]


@case
def own_group_of_another_size():
    return launch(total)


@case
def mismatch_in_own_group():
    try:
        return launch(metric_on_rank_0, world_size=3)
    finally:  # Its connections were closed, to wake the ranks.
        dist.destroy_process_group()
        init_distributed()


@case
def own_group_again():
    dist.barrier()
    dist.destroy_process_group()
    init_distributed()
    value = total()
    dist.barrier()
    dist.destroy_process_group()
    return value


Path(sys.argv[1], f"{me}.json").write_text(json.dumps(seen))
launch(lambda: 1 / (dist.get_rank() - 1), world_size=3)
