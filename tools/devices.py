"""Which device and backend the tests' ranks get on this machine."""

import torch

from everyrank._launch.devices import ALONE, decide
from everyrank.accelerator import collective_backend


def accelerator() -> str | None:
    """Return the type of accelerator that a launch may use, if there is one."""
    chosen = decide(ALONE).device.type
    return None if chosen == "cpu" else chosen


def describe() -> str:
    cpu = f"device cpu, backend {collective_backend('cpu')}"
    if (kind := accelerator()) is None:
        used = cpu
    else:
        count, backend = torch.accelerator.device_count(), collective_backend(kind)
        used = f"device {kind}, backend {backend} for up to {count} rank(s); for more, {cpu}"
    return f"torch {torch.__version__}: {used}"
