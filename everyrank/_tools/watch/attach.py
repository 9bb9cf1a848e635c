"""Give a watcher to each default group that this process makes."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Mapping

import torch
import torch.distributed as dist

from everyrank._guard import interrupts
from everyrank._guard.ending import end_deadlock
from everyrank._guard.inside import Watcher
from everyrank._guard.link import own_connection, port_of
from everyrank._guard.settings import Settings, inherited
from everyrank._tools.watch.joining import Joining
from everyrank._torch.versions import too_old
from everyrank._trace import hooks
from everyrank._trace.call_log import CallLog

_watcher: Watcher | None = None
_joining: Joining | None = None
_holds_store, _groups = False, 0
_inherited: list[Watcher] = []


def attach(at_start: Mapping[str, str] | None = None) -> None:
    """``at_start`` is the environment that this process was given."""
    global _joining
    if advice := too_old(torch.__version__):
        hooks.say(f"This process is not watched. {advice}")
    elif dist.is_available():
        hooks.install(hooks.call_log)
        hooks.on_default_group = _on_default_group
        _joining = joining = Joining(at_start or dict(os.environ))
        hooks.on_step = lambda: joining.at_step(_watcher.call_log if _watcher else None)
        atexit.register(_at_exit)  # The program's own handlers come later, and so run earlier.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=_forget)


def _on_default_group(group: dist.ProcessGroup | None) -> bool:
    """Return whether the group is ours to watch. A ``launch`` brings its own explainer."""
    try:
        if _joining:
            _joining.stop()
        if (settings := inherited()) is None and _watcher is None:
            return False
        _leave("group", sys.exc_info()[1])
        if group is not None and settings is not None and dist.get_backend(group) != "fake":
            _join(group, settings)
    except Exception as error:
        hooks.call_log = None
        hooks.say(f"This process is no longer watched, after {error!r}. The job goes on.")
    return True


def _join(group: dist.ProcessGroup, settings: Settings) -> None:
    global _watcher, _holds_store, _groups
    rank, size, stores = group.rank(), group.size(), [group.get_group_store()]
    port = port_of(stores[0])
    by_launcher = _joining is not None and _joining.launchers_port() == str(port)
    _holds_store = rank == 0 and port is not None and not by_launcher
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")

    def connect() -> dist.Store:
        # A launcher's store outlives a group, and still holds what earlier ones left in it.
        store = dist.PrefixStore(f"everyrank/watch/{restart}/{size}", own_connection(stores.pop()))
        return dist.PrefixStore(str(store.add(f"{rank}.turns", 1)), store)

    _watcher = Watcher(connect, CallLog(rank, size, strict=False), settings, end_deadlock)
    interrupts.listen()
    _groups += 1
    _watcher.inquiry.number = _groups
    hooks.install(_watcher.call_log)
    if multiprocessing.parent_process() is not None:  # A forked child skips atexit.
        multiprocessing.util.Finalize(None, _at_exit, exitpriority=0)


def _leave(ending: str, error: BaseException | None) -> None:
    global _watcher
    if (watcher := _watcher) is not None:
        _watcher = hooks.call_log = None
        watcher.leave(ending, error, _holds_store)


def _at_exit() -> None:
    try:
        error = getattr(sys, "last_value", None) or sys.exc_info()[1]
        if _joining and error is None:
            _joining.say_if_alone("has ended")
        _leave("process", error)
    except (Exception, KeyboardInterrupt) as problem:
        hooks.say(f"There is no summary, because of {problem!r}.")


def _forget() -> None:
    """A forked worker has none of the watcher's threads, and is no rank."""
    global _watcher
    interrupts.forget()
    if _joining:
        _joining.alone_among = 0
    if _watcher is not None:
        _inherited.append(_watcher)  # Its handles must not be destroyed here.
        _watcher = hooks.call_log = None
