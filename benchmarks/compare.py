"""What `everyrank compare` adds to a script's memory and time."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time

import psutil
from _report import machine

WIDTH, DEPTH, STEPS = 2048, 12, 3


def train() -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    from everyrank import init_distributed

    device = init_distributed()
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))).to(device)
    wrapped: torch.nn.Module = model
    if sys.argv[1] == "DDP":
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    else:
        for unit in (*model, model):
            fully_shard(unit)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    for batch in torch.randn(STEPS, 8, WIDTH):
        mine = batch[dist.get_rank() :: dist.get_world_size()].to(device)
        wrapped(mine).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()


def measure(tool: str, kind: str) -> tuple[float, float]:
    """Return the seconds, and the largest resident size of one of the two ranks, in GB."""
    command = [sys.executable, "-m", "everyrank", tool, "--nproc", "2", __file__, kind]
    # Or glibc's keeping of freed memory would be most of what differs.
    environ = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    began, peak = time.perf_counter(), 0
    with tempfile.TemporaryFile() as output:
        job = psutil.Popen(command, env=environ, stdout=output, stderr=subprocess.STDOUT)
        while job.poll() is None:
            with contextlib.suppress(psutil.Error):
                if len(ranks := job.children()) == 2:
                    peak = max(peak, *(rank.memory_info().rss for rank in ranks))
            time.sleep(0.02)
        output.seek(0)
        assert job.returncode == 0, output.read().decode()
    return time.perf_counter() - began, peak / 1e9


if __name__ == "__main__" and sys.argv[1:]:
    train()
elif __name__ == "__main__":
    print(f"{machine()}\n{DEPTH * WIDTH * (WIDTH + 1):,} parameters, {STEPS} steps, two ranks")
    for kind in ("DDP", "FSDP2"):
        for tool in ("watch", "compare"):
            seconds, peak = measure(tool, kind)
            print(f"{kind:6}{tool:8}{seconds:5.0f} s {peak:5.2f} GB a rank", flush=True)
