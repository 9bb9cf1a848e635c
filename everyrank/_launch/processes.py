"""Watch and end processes, and keep their talk on this machine, on any platform."""

import contextlib
import functools
import os
import signal
import sys
from typing import NamedTuple

import psutil


class Afterwards(NamedTuple):
    """A spawned rank's last word on a launch."""

    reusable: bool
    imported: list[str]
    """Modules that it can't unload, and that its successors had better start with."""


def is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def kill_rank(pid: int) -> None:
    """Kill a rank and whatever it started, such as a DataLoader's workers."""
    if sys.platform == "win32":
        with contextlib.suppress(psutil.Error):
            rank = psutil.Process(pid)
            for process in [*rank.children(recursive=True), rank]:
                process.kill()
    else:
        # Each rank leads a process group. macOS refuses to signal a group of zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


@functools.cache
def loopback_interface() -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == "127.0.0.1" for entry in addresses):
            return str(name)
    return None
