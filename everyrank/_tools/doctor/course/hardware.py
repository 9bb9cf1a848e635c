"""Describe this machine, and work out how many lessons it can hold at once."""

import contextlib
import math
import os
import platform
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from everyrank._base.launchers import launcher
from everyrank._launch.client import uses_fork
from everyrank._launch.devices import ALONE, decide
from everyrank._launch.limits import available_memory
from everyrank._tools.doctor import devices, job
from everyrank._tools.doctor.report import Report
from everyrank.accelerator import Place

_MOST_JOBS = 8  # With more, the slowest lesson alone sets the time.
_MOST_RANKS = 8  # In any launch of a lesson
# Allowances for one lesson's processes, and for one process on a device
_FORKED_BYTES, _FRESH_BYTES, _CONTEXT_BYTES = 3 << 30, 5 << 30, 1 << 30


def describe(report: Report) -> dict[str, Any]:
    """Add the devices and their problems to ``report``, and return what the saved report keeps."""
    if place := job.find(report, join=False):
        report.problem(
            f"--course starts ranks of its own, but {launcher()} started this process as "
            f"rank {place.rank} of {place.world_size}.",
            "Run it without a launcher, or as the only task of srun.",
        )
    devices.check(report)
    devices.choose(report, ALONE)
    seen, facts = devices.look(), report.facts
    if dist.is_nccl_available():
        facts["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    del facts["Interpreter"]  # People paste this in public, and a path holds their name.
    return {
        "versions": {
            "everyrank": facts["everyrank"],
            "python": facts["Python"],
            "torch": facts["PyTorch"],
            "nccl": facts.get("NCCL"),
            "driver": seen.driver or None,
        },
        "system": platform.platform(),
        "cores": cores(),
        "devices": seen.usable,
    }


def cores(quota: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    found = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        found = len(os.sched_getaffinity(0))
    # A container may see every core of its host. No limit reads as "max".
    with contextlib.suppress(OSError, ValueError):
        allowed, period = map(int, quota.read_text().split())
        found = min(found, math.ceil(allowed / period))
    return found


def room() -> int:
    """Return how many lessons the cores, the memory and the accelerator allow at once."""
    # A lesson spends much of its time in one process, so even two cores can take two.
    by_cores = max(min(cores(), 2), cores() // 2)
    each = _FORKED_BYTES if uses_fork() else _FRESH_BYTES
    limits = [_MOST_JOBS, by_cores]
    if (device := decide(ALONE).device).type != "cpu":
        each += _MOST_RANKS * _CONTEXT_BYTES // 2  # The vendor's libraries load in every rank.
        limits.append(_device_room(device))
    return max(1, min(*limits, available_memory() // each))


def _device_room(device: torch.device) -> int:
    number = torch.accelerator.device_count()
    try:
        shared = decide(Place(0, number + 1, 0, number + 1)).device.type != "cpu"
    except RuntimeError:
        shared = False
    # One for the lesson's own process, and one to spare for tensors.
    processes = 2 + (math.ceil(_MOST_RANKS / number) if shared else 1)
    ask = getattr(torch.get_device_module(device), "get_device_properties", lambda _: None)
    smallest = min(getattr(ask(index), "total_memory", 0) for index in range(number))
    return int(smallest // (processes * _CONTEXT_BYTES))
