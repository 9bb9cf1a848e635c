"""What sampling costs a rank, and how long the summary of a large job takes."""

import dataclasses
import threading
import time

import torch
import torch.distributed as dist
from _report import machine
from torch.nn.parallel import DistributedDataParallel

from everyrank import launch, tiny
from everyrank._trace import hooks
from everyrank._trace.sampler import Sampler
from everyrank._trace.slowness import summarize
from everyrank._trace.time_use import TimeUse

SECONDS, RANKS = 40, 4096
WINDOWS = [(0, 5), (5, 20), (20, SECONDS)]


def sampled_job() -> tuple[list[tuple[float, float]], TimeUse]:
    """Return the seconds of a step, and the sampler's share of them, in each window."""
    model = DistributedDataParallel(tiny.Transformer())
    (inputs,), (targets,) = tiny.text_batches(1, 16)
    assert hooks.call_log is not None
    before, sampler = set(threading.enumerate()), Sampler(hooks.call_log)
    (thread,) = set(threading.enumerate()) - before
    clock, readings = time.pthread_getcpuclockid(thread.ident or 0), []
    start, more = time.perf_counter(), torch.ones(1)
    while more:
        readings.append((time.perf_counter() - start, time.clock_gettime(clock)))
        tiny.loss(model(inputs), targets).backward()
        dist.broadcast(more.fill_(readings[-1][0] < SECONDS), 0)
    sampler.stop()
    costs = []
    for first, last in WINDOWS:
        window = [reading for reading in readings if first <= reading[0] <= last]
        wall, used = (b - a for a, b in zip(window[0], window[-1], strict=True))
        costs.append((wall / (len(window) - 1), used / wall))
    return costs, sampler.time_use()


def main() -> None:
    results = launch(sampled_job, device="cpu")
    print(machine())
    for (first, last), (step, share) in zip(WINDOWS, results[0][0], strict=True):
        print(f"{first} to {last} s: the sampler uses {share:.2%} of a {1000 * step:.0f} ms step")
    time_use = results[0][1]
    time_use = dataclasses.replace(
        time_use, flights=[f._replace(ranks=RANKS) for f in time_use.flights]
    )
    # Make it wait enough for the summary to compare the collectives, which is its slowest path.
    time_use.spots = [
        (spot._replace(activity="collective"), seconds) for spot, seconds in time_use.spots
    ]
    start = time.perf_counter()
    lines = summarize(dict.fromkeys(range(RANKS), time_use), RANKS).splitlines()
    print(f"{RANKS:,} ranks: {len(lines)} lines in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
