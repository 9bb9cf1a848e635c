"""Watch and end processes, and keep their talk on this machine, on any platform."""

import contextlib
import ctypes
import functools
import os
import signal
import subprocess
import sys
from typing import Any, NamedTuple

import psutil

APART: dict[str, Any] = {"start_new_session": True}
"""Options for ``Popen`` that keep the terminal's Ctrl-C from a process."""
if sys.platform == "win32":  # It has no sessions, and would ignore that option.
    APART = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}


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


def use_large_pages() -> None:
    """Make forking this process, and ending its copies, cheap: both visit every page that it has.

    It takes a moment, and does nothing before Linux 6.1.
    """
    madvise, collapse = ctypes.CDLL(None).madvise, 25
    with contextlib.suppress(OSError, psutil.Error):  # A sandbox may not show the map.
        for region in psutil.Process().memory_maps(grouped=False):
            if region.path in ("[heap]", "[anon]") and region.perms == "rw-p":
                start, end = (int(address, 16) for address in region.addr.split("-"))
                madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), collapse)


def kill_rank(pid: int) -> None:
    """Kill a rank and whatever it started, such as a DataLoader's workers."""
    if sys.platform == "win32":
        with contextlib.suppress(psutil.Error):
            rank = psutil.Process(pid)
            for process in [*rank.children(recursive=True), rank]:
                with contextlib.suppress(psutil.Error):  # One may end with another.
                    process.kill()
    else:
        # Each rank leads a process group. macOS refuses to signal a group of zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(pid, signal.SIGKILL)


def on_loopback() -> dict[str, str]:
    """Without these, the backends listen on whatever address the host's name resolves to."""
    interface = loopback_interface()
    return {f"{backend}_SOCKET_IFNAME": interface for backend in ("GLOO", "NCCL") if interface}


@functools.cache
def loopback_interface() -> str | None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == "127.0.0.1" for entry in addresses):
            return str(name)
    return None
