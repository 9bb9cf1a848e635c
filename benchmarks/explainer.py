"""Measure what the explainer costs a DDP loop on two CPU ranks, and how soon it reports a hang.

make bench BENCH=explainer
"""

import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable

import psutil
import torch
import torch.distributed as dist
from _report import machine, spread
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from everyrank import DeadlockError, launch
from everyrank._trace import hooks
from everyrank.cifar import LeNet

PAIRS = 80

# A model, its input's shape on each rank, and the steps in a block.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], int]] = {
    "transformer layer, 8 x 64 tokens": (
        lambda: nn.TransformerEncoderLayer(128, 4, 512, batch_first=True),
        (8, 64, 128),
        2,
    ),
    "LeNet, 8 images": (LeNet, (8, 3, 32, 32), 6),
    "one 10 x 10 layer": (lambda: nn.Linear(10, 10), (8, 10), 15),
}


def ms_per_step(name: str) -> dict[bool, list[float]]:
    """Time short blocks of one loop, with the explainer's hooks in place and taken out.

    Whole launches differ from each other by more than the explainer costs. Its reporting thread,
    which wakes ten times a second, runs on both sides, as it does with ``explain=False``.
    """
    make, shape, steps = MODELS[name]
    model, batch = DistributedDataParallel(make()), torch.randn(shape)
    optimizer = torch.optim.AdamW(model.parameters())
    call_log = hooks.call_log
    times: dict[bool, list[float]] = {True: [], False: []}
    for turn in range(PAIRS):  # In both orders, so that drift cancels.
        for watched in (turn % 2 == 0, turn % 2 == 1):
            hooks.remove()
            if watched:
                hooks.install(call_log)
            for step in range(-1, steps):
                if step == 0:
                    began = time.perf_counter()
                optimizer.zero_grad()
                model(batch).square().mean().backward()
                optimizer.step()
            times[watched].append(1000 * (time.perf_counter() - began) / steps)
    return times


def overhead(name: str) -> None:
    times = launch(ms_per_step, name, device="cpu")[0]
    costs = [100 * (on / off - 1) for on, off in zip(times[True], times[False], strict=True)]
    low, median, high = statistics.quantiles(costs)
    print(
        f"{name:33} {statistics.median(times[False]):6.2f} ms a step, {median:+5.1f}% "
        f"(quartiles {low:+.1f} and {high:+.1f}, n={PAIRS})"
    )


def us_per_call(one_core: bool, calls: int = 500) -> dict[str, list[float]]:
    """Take turns at a bare all-reduce's processor time, on all of the process's threads.

    Much of a bare call's time can go into waking Gloo's thread on another core.
    """
    if one_core:
        core = min(os.sched_getaffinity(0))
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, [core])
    x, call_log = torch.ones(4), hooks.call_log
    times: dict[str, list[float]] = {}
    for _ in range(40):
        for name, log in {
            "bare": None,
            "hooks that do nothing": None,
            "explained": call_log,
        }.items():
            hooks.remove()
            if name != "bare":
                hooks.install(log)
            began = time.process_time()
            for _ in range(calls):
                dist.all_reduce(x)
            times.setdefault(name, []).append(1e6 * (time.process_time() - began) / calls)
    return times


def mismatch() -> None:
    dist.all_reduce(torch.ones(1 + dist.get_rank()))


def both_receive() -> None:
    dist.recv(torch.ones(1), 1 - dist.get_rank())


def uneven_batches() -> None:
    model = DistributedDataParallel(nn.Linear(1, 1))
    for _ in range(5 + dist.get_rank()):
        model(torch.ones(1)).backward()


def main() -> None:
    print(f"The explainer's cost per DDP step. {machine()}")
    for name in MODELS:
        overhead(name)
    for one_core in (False, True) if sys.platform == "linux" else (False,):
        cores = "one core" if one_core else "all cores"
        print(f"Microseconds of processor time for an all-reduce on one rank, with {cores}")
        [times] = launch(us_per_call, one_core, world_size=1, device="cpu")
        for name, samples in times.items():
            factor = statistics.median(samples) / statistics.median(times["bare"])
            print(f"{name:33} {spread(samples, 0)}, {factor:.1f} times the bare call's")
    print("Seconds from launch to DeadlockError")
    for program in (mismatch, both_receive, uneven_batches):
        seconds = []
        for _ in range(3):
            began = time.perf_counter()
            with contextlib.suppress(DeadlockError):
                launch(program, device="cpu")
                raise AssertionError("the hang was not reported")
            seconds.append(time.perf_counter() - began)
        print(f"{program.__name__:33} {spread(seconds, 2)}")


if __name__ == "__main__":
    main()
