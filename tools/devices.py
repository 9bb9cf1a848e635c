"""Which device and backend the tests' ranks get on this machine."""

import torch

from everyrank.accelerator import collective_backend, decide


def accelerator() -> str | None:
    """Return the type of accelerator that a launch may use, if there is one."""
    chosen = decide(None).device.type
    return None if chosen == "cpu" else chosen


def describe() -> str:
    cpu = f"device cpu, backend {collective_backend('cpu')}"
    if (kind := accelerator()) is None:
        used = cpu
    elif (backend := collective_backend(kind)) is None:
        used = f"device {kind} outside a group; in one, {cpu}"
    else:
        count = torch.accelerator.device_count()
        used = f"device {kind}, backend {backend} for up to {count} rank(s); for more, {cpu}"
    return f"torch {torch.__version__}: {used}"
