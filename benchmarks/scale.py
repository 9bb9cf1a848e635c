"""Time and memory of a warm launch, from 2 to 64 CPU ranks that each take one DDP step.

make bench BENCH=scale
"""

import statistics
import time

import psutil
import torch.distributed as dist
from _one_step import one_step
from _report import machine, spread

from everyrank import launch

SIZES = (2, 4, 8, 16, 32, 64)
ROUNDS = 3


def step_and_weigh() -> int:
    """Return this rank's memory while all are alive, with rank 0 adding the server's."""
    one_step()
    dist.barrier()
    own = psutil.Process()
    # PSS splits a shared page among its users, so that the ranks' figures can be added up.
    processes = [own, own.parent()] if dist.get_rank() == 0 else [own]
    size = sum(process.memory_full_info().pss for process in processes)
    dist.barrier()
    return size


def main() -> None:
    launch(one_step, device="cpu")
    seconds: dict[int, list[float]] = {size: [] for size in SIZES}
    gigabytes: dict[int, list[float]] = {size: [] for size in SIZES}
    for _ in range(ROUNDS):
        for size in SIZES:
            start = time.perf_counter()
            launch(one_step, world_size=size, device="cpu")
            seconds[size].append(time.perf_counter() - start)
            if psutil.LINUX:
                gigabytes[size].append(
                    sum(launch(step_and_weigh, world_size=size, device="cpu")) / 1e9
                )

    print(f"One DDP step. {machine()}")
    for size in SIZES:
        memory = f"{spread(gigabytes[size], 2)} GB" if psutil.LINUX else "(PSS needs Linux)"
        ratio = statistics.median(seconds[size]) / statistics.median(seconds[SIZES[0]])
        print(f"{size:3} ranks  {spread(seconds[size], 2):28} s  {ratio:5.1f} times   {memory}")


if __name__ == "__main__":
    main()
