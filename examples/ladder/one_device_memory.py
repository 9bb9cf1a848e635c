"""one_device.py, with the memory that its tensors take: at each step's peak, and after it.

python one_device_memory.py
"""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader, RandomSampler

from common import Report, parse_flags
from data import make_data
from model import Transformer, next_token_loss

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed


@contextmanager
def measured(device: torch.device) -> Iterator[None]:
    """Print the most memory that tensors took during the block, and what they take after it."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        yield
        peak, after = torch.accelerator.max_memory_allocated(), torch.accelerator.memory_allocated()
    else:  # The total covers only what was allocated and released under a profiler.
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            yield
        events = read_trace(profiler)
        totals = [e["args"]["Total Allocated"] for e in events if e["name"] == "[memory]"]
        peak, after = max(totals), totals[-1]
    print(f"  {peak / 1e6:.1f} MB at the peak, and then {after / 1e6:.1f} MB")


def has_counters(device: torch.device) -> bool:
    probe = torch.empty(1, device=device)
    with suppress(RuntimeError):
        return torch.accelerator.memory_allocated() >= probe.nbytes
    return False


def read_trace(profiler: profile) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := f"{folder}/trace.json")
        return sorted(json.loads(Path(path).read_bytes())["traceEvents"], key=lambda e: e["ts"])


def main() -> None:
    args = parse_flags()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Otherwise the profiler logs to stderr.
    device = init_distributed()
    if device.type != "cpu" and not has_counters(device):
        print(f"{device} keeps no count of its memory, so this runs on the CPU.")
        device = torch.device("cpu")
    torch.manual_seed(0)
    print("the model")
    with measured(device):
        model = Transformer(args.width, args.depth, args.heads, args.length)
        model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    data = make_data(args.steps_per_epoch * args.batch_size, args.length)
    sampler = RandomSampler(data, generator=torch.Generator())
    batch_size = args.batch_size
    loader = DataLoader(data, batch_size, sampler=sampler)

    report = Report(args, device)
    for epoch in range(args.epochs):
        sampler.generator.manual_seed(epoch)
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            with measured(device):
                loss = next_token_loss(model(x), y)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                report.step(loss)


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
