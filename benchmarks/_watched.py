"""The programs that ``watch.py`` runs under ``everyrank watch``. Rank 0 prints their figures."""

import json
import os
import sys
import threading
import time

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from everyrank._trace import sampler

PAIRS, STEPS = 40, 6


def join(turn: int, watched: str) -> None:
    """The watcher comes and goes with the group, threads and all."""
    os.environ["EVERYRANK_WATCH"] = watched
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    rank, store_part = int(os.environ["RANK"]), dist.PrefixStore(str(turn), store)
    dist.init_process_group("gloo", store=store_part, rank=rank, world_size=2)


def step_seconds(sharded: bool, length: int) -> float:
    layers = [nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(4)]
    model: nn.Module = nn.Sequential(*layers)
    if sharded:
        mesh = dist.init_device_mesh("cpu", (2,))
        for module in (*layers, model):
            fully_shard(module, mesh=mesh)
    else:
        model = DistributedDataParallel(model, bucket_cap_mb=1)
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(length, 64, 128)
    for step in range(-5, STEPS):
        if step == 0:
            began = time.perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return (time.perf_counter() - began) / STEPS


def cost(sharded: bool) -> object:
    sampler._OFTEN = sampler._SELDOM  # As it is once a job has run for 20 s.
    settings, times = os.environ["EVERYRANK_WATCH"], dict[bool, list[float]]({True: [], False: []})
    join(-1, "")
    length = torch.tensor(max(1, round(4 * 0.1 / step_seconds(sharded, 4))))  # For about 100 ms.
    dist.broadcast(length, 0)
    dist.destroy_process_group()
    for turn in range(2 * PAIRS):  # In both orders, so that drift cancels.
        join(turn, settings if (watched := turn % 4 in (0, 3)) else "")
        times[watched].append(step_seconds(sharded, int(length)))
        dist.destroy_process_group()
    return times[True], times[False]


def processor_time() -> object:
    """Return what watching adds to a call on the calling thread, and its own threads' share."""
    sampler._OFTEN = sampler._SELDOM
    settings, x, seconds = os.environ["EVERYRANK_WATCH"], torch.ones(1), [0.0, 0.0]
    for turn in range(8):
        join(turn, settings if (watched := turn % 4 in (0, 3)) else "")
        time.sleep(1)
        began = time.thread_time()
        for _ in range(1000):
            dist.all_reduce(x)
        seconds[watched] += (time.thread_time() - began) / 4000
        dist.destroy_process_group()
    join(8, settings)
    threads = [thread.ident or 0 for thread in threading.enumerate() if thread.name == "everyrank"]
    readings = []
    for _ in range(6):
        used = sum(time.clock_gettime(time.pthread_getcpuclockid(each)) for each in threads)
        readings.append((used, time.perf_counter()))
        step_seconds(False, 6)
    (used, began), (total, now) = readings[1], readings[-1]
    return seconds[1] - seconds[0], (total - used) / (now - began)


def memory() -> object:
    dist.init_process_group("gloo")
    sizes, x, rank = list[int](), torch.ones(1), dist.get_rank()
    for _ in range(4):
        for tag in range(len(sizes) * 10_000, (len(sizes) + 1) * 10_000):
            dist.all_reduce(x)
            (dist.send if rank else dist.recv)(x, 1 - rank, tag=tag)
        sizes.append(psutil.Process().memory_info().rss)
    return sizes


def hang(kind: str) -> object:
    dist.init_process_group("gloo")
    dist.barrier()
    if (rank := dist.get_rank()) == 0:
        print(time.time(), flush=True)
    if kind == "mismatch":
        return dist.all_reduce(torch.ones(1 + rank))
    return dist.recv(torch.ones(1), 1 - rank)


if __name__ == "__main__":
    name = sys.argv[1]
    runs = {"DDP": lambda: cost(False), "FSDP2": lambda: cost(True), "memory": memory}
    runs["processor"] = processor_time
    result = runs[name]() if name in runs else hang(name)
    if os.environ["RANK"] == "0":
        print(json.dumps(result))
