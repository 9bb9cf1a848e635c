"""ddp.py under PyTorch's profiler, with a chore on rank 0 that makes it slow.

torchrun --standalone --nproc-per-node 2 ddp_profiled.py
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import profile, record_function, schedule
from torch.utils.data import DataLoader, DistributedSampler

from common import Report, divide, parse_flags, say
from data import make_data
from model import Transformer, next_token_loss

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed

EVENTS = "ProfilerStep", "DataLoader", ".forward", "backward()", ":all_reduce", "Optimizer.step"
SKIPPED, KEPT = 2, 4  # steps
DELAY = 0.1  # seconds


def send_to_dashboard(loss: float) -> None:
    if dist.get_rank() == 0:
        time.sleep(DELAY)  # Stands for a request to a server.


def compare_ranks(profiler: profile) -> None:
    """Print the time that each rank's step spent in the events whose names contain ``EVENTS``."""
    events, ranks = profiler.key_averages(), range(dist.get_world_size())
    say(f"{'in one step':16}" + "".join(f"{f'rank {rank}':>12}" for rank in ranks))
    for word in EVENTS:
        times = [max(e.cpu_time_total, e.device_time_total) for e in events if word in e.key]
        everyones = [0.0 for _ in ranks]
        dist.all_gather_object(everyones, max(times, default=0) / KEPT / 1000)
        say(f"{word.strip('.:()'):16}" + "".join(f"{each:9.1f} ms" for each in everyones))


def main() -> None:
    args = parse_flags()
    if args.epochs * args.steps_per_epoch < SKIPPED + KEPT:
        sys.exit(f"The profile takes {SKIPPED + KEPT} steps. Raise --epochs or --steps-per-epoch.")
    device = init_distributed()
    torch.manual_seed(0)
    model = Transformer(args.width, args.depth, args.heads, args.length)
    model = DistributedDataParallel(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    data = make_data(args.steps_per_epoch * args.batch_size, args.length)
    sampler = DistributedSampler(data)
    batch_size = divide(args.batch_size, dist.get_world_size(), "--batch-size")
    loader = DataLoader(data, batch_size, sampler=sampler)

    report = Report(args, device)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise the profiler logs to stderr.
    steps = schedule(wait=SKIPPED - 1, warmup=1, active=KEPT, repeat=1)
    profiler = profile(schedule=steps, acc_events=True)
    profiler.start()
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            loss = next_token_loss(model(x), y)
            with record_function("backward()"):
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss.detach(), op=dist.ReduceOp.AVG)  # Only for the report
            report.step(loss)
            send_to_dashboard(loss.item())
            profiler.step()
    profiler.stop()
    profiler.export_chrome_trace(f"rank_{dist.get_rank()}.json")
    compare_ranks(profiler)
    dist.barrier()  # No rank exits while a collective is under way.


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
