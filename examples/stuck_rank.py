"""A job whose last rank gets stuck for a while, and the evidence that plain PyTorch can keep of it.

A step that takes too long leaves every rank's stack in stacks/, and its Flight Recorder's record in
dumps/. With --roll-call the job fails instead, and names the rank.

torchrun --standalone --nproc-per-node 3 stuck_rank.py
"""

import faulthandler
import pickle
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist


def dump_evidence() -> None:
    with open(f"stacks/rank_{dist.get_rank()}", "a") as file:
        faulthandler.dump_traceback(file)
    c10d: Any = torch._C._distributed_c10d  # Private: Gloo has no public call for this.
    record = pickle.loads(c10d._dump_fr_trace())
    if "" in (groups := record["pg_config"]):  # Gloo leaves out the name that torchfrtrace needs.
        groups["0"] = groups.pop("")  # The default group's, and this job has no other.
    Path(f"dumps/rank_{dist.get_rank()}").write_bytes(pickle.dumps(record))


@contextmanager
def watchdog(seconds: float) -> Iterator[None]:
    """If the block takes longer than this, write down where this rank is, and what it has sent."""
    # faulthandler.dump_traceback_later works even if the stuck code holds the GIL. But it reads
    # the stacks while other threads change them, which can crash the process.
    timer = threading.Timer(seconds, dump_evidence)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()  # A dump that has begun can take seconds, and needs the group.


def read_shard(step: int) -> torch.Tensor:
    if step == 5 and dist.get_rank() == dist.get_world_size() - 1:
        time.sleep(6)  # A disk that doesn't answer.
    return torch.ones(3)


def train(roll_call: bool) -> None:
    for step in range(1, 6):
        start = time.perf_counter()
        with watchdog(seconds=2):
            batch = read_shard(step)
            if roll_call:
                dist.monitored_barrier(timeout=timedelta(seconds=2), wait_all_ranks=True)
            dist.all_reduce(batch)
        if dist.get_rank() == 0:
            print(f"step {step} took {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    for folder in ("dumps", "stacks"):
        Path(folder).mkdir(exist_ok=True)
    dist.init_process_group("gloo")
    train("--roll-call" in sys.argv)
    dist.barrier()  # A rank that exits straight after an all-reduce can abort on its way out.
    dist.destroy_process_group()
