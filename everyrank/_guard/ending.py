"""End a deadlock as the groups' timeouts would, only sooner: each call that is stuck raises.

So the script's ``except`` and ``finally`` still run, and what it does then is up to it.
"""

import contextlib
import os
import sys
import threading
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from everyrank._base.errors import DeadlockError, follows_from_a_peer
from everyrank._guard.link import NoAnswer
from everyrank._hangs import Finding
from everyrank._trace import hooks

if TYPE_CHECKING:
    from everyrank._guard.inside import Watcher

_UNUSED_TAG = 2**31 - 1
_WAKING_SECONDS = 5.0


def end_deadlock(watcher: "Watcher", _: Finding) -> None:
    log = watcher.call_log
    if watcher.responder.has_left:
        return
    if watcher.settings.keep_running:
        hooks.say(f"Rank {log.rank} is left running, on {watcher.responder.host}.")
        return
    _flush()
    if watcher.settings.guest:  # Its runs are only trials, and it has no use for their tracebacks.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        _wait_for_peers(watcher)
        _exit()
    stuck = _waited_in(watcher)
    _hide_the_traceback()
    _wait_for_peers(watcher)
    if hooks.call_log is log:
        hooks.call_log = None
    log.release(DeadlockError("everyrank watch has ended this call, for the reason it printed."))
    for group in hooks.groups():
        if group.group_name in stuck:
            close_connections(group)
    # Nothing interrupts new_group, which waits in the store, nor Gloo on macOS and Windows.
    if not watcher.stopped.wait(_WAKING_SECONDS) and _waited_in(watcher):
        _flush()
        _exit()
    watcher.stopped.set()


def close_connections(group: dist.ProcessGroup) -> None:
    """Gloo ignores abort(), but on Linux closes all of a group's connections if a wait expires."""
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def _waited_in(watcher: "Watcher") -> set[str]:
    monitor = watcher.responder.monitor
    return {op.series.group for op in monitor.look(None, monitor.has_moved()).waits}


def _hide_the_traceback() -> None:
    """One from each rank would push the explanation off the screen, and add nothing to it."""
    show = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        closed = follows_from_a_peer(error) or "caused pair closure" in str(error)
        if not (closed or isinstance(error, DeadlockError)):
            show(kind, error, trace)

    sys.excepthook = hook


def _wait_for_peers(watcher: "Watcher") -> None:
    """A rank that hasn't heard the verdict would take another's ending for a new failure."""
    link, until = watcher.link, time.monotonic() + 1 + 2 * watcher.responder.tick
    with contextlib.suppress(NoAnswer):
        link.count("ending")
        while time.monotonic() < until and not watcher.responder.closed:
            present = (link.read("ending", int) or 0) + (link.read("left", int) or 0)
            if present >= watcher.call_log.world_size:
                break
            time.sleep(0.05)


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        flushing = threading.Thread(target=stream.flush, daemon=True)
        flushing.start()
        flushing.join(0.5)  # The stuck thread may hold its lock.


def _exit() -> None:
    with contextlib.suppress(Exception):  # A DataLoader's workers would linger for seconds.
        for child in sys.modules["multiprocessing"].active_children():
            if child.daemon:
                child.kill()
    os._exit(1)
