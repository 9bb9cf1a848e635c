"""Refuse a job that this machine can't hold, before anything starts."""

import contextlib
import operator
from pathlib import Path

import psutil

from everyrank._base.errors import NoRoomError

MAX_WORLD_SIZE = 128

# What a rank that has trained a small model keeps to itself, rounded up. Forked ranks share torch.
_FORKED_RANK_BYTES = 48 << 20
_FRESH_RANK_BYTES = 400 << 20


def checked_world_size(world_size: int) -> int:
    if isinstance(world_size, bool) or not hasattr(world_size, "__index__"):
        raise TypeError(f"world_size must be a whole number of ranks, not {world_size!r}.")
    if world_size < 1:
        raise ValueError(f"world_size must be at least 1, not {world_size}.")
    return operator.index(world_size)


def check_room(world_size: int, fork: bool, argument_bytes: int = 0, idle: int = 0) -> None:
    if world_size > MAX_WORLD_SIZE:
        raise NoRoomError(
            world_size,
            f"is past the limit of {MAX_WORLD_SIZE} ranks that launch starts on one machine. "
            "Use fewer, or start a larger job with torchrun.",
        )
    each = (_FORKED_RANK_BYTES if fork else _FRESH_RANK_BYTES) + argument_bytes
    available = available_memory() + idle * _FRESH_RANK_BYTES
    if world_size * each > available:
        raise NoRoomError(
            world_size,
            f"needs about {world_size * each / 1e9:.1f} GB of memory "
            f"({each / 1e6:.0f} MB a rank, with its copy of the arguments), and "
            f"{available / 1e9:.1f} GB is free. That is room for {available // each} ranks: use "
            "fewer, or free some memory.",
        )


def available_memory(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    available: int = psutil.virtual_memory().available
    # In a container, the machine's free memory is not all ours. No limit reads as "max".
    with contextlib.suppress(OSError, ValueError, KeyError):
        limit = int((cgroup / "memory.max").read_text())
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
        available = min(available, max(0, limit - int(used["anon"])))
    return available
