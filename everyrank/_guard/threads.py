"""Tell from its stack whether a thread that waits for no operation may still do something."""

import sys
import threading
from types import FrameType

from everyrank._torch.source import HELPER_THREADS
from everyrank._trace.sites import owner, stack_of

_JOINING = {"Thread.join", "_shutdown", "Future.result"}
# The threads that these modules start serve the others, and never call the program's code.
_HELPERS = (
    "logging.handlers",
    "multiprocessing.pool",
    "multiprocessing.queues",
    "multiprocessing.resource_sharer",
    "tqdm",
    *HELPER_THREADS,
)


def is_passive(thread: threading.Thread, top: FrameType) -> bool:
    """Whether this thread will do nothing unless another one of this process wakes it."""
    if isinstance(thread, threading.Timer):
        return False
    frames = list(stack_of(top))
    for frame in frames:
        if not _is_stdlib(frame):
            break
        if frame.f_code.co_qualname in _JOINING and frame.f_locals.get("timeout") is None:
            return True
    if not {owner(frame.f_code.co_filename) for frame in frames} <= {"torch", "machinery"}:
        return False
    entry = next((frame for frame in reversed(frames) if _module(frame) != "threading"), top)
    # A pool's callbacks run in the thread that takes its results, which another process wakes.
    match _module(entry), entry.f_code.co_name:
        case "concurrent.futures.thread", "_worker":
            return entry is top
        case "concurrent.futures.process", "run":
            idle = not entry.f_locals["self"].pending_work_items
            return idle and _module(top) == "selectors"
        case "multiprocessing.pool", "_handle_results":
            return not entry.f_locals["cache"]
    return thread.daemon and _module(entry).startswith(_HELPERS)


def is_at_work(thread: threading.Thread, top: FrameType) -> bool:
    """Whether ending the job could lose what this thread, which is not passive, is doing.

    Libraries keep daemon threads for logs and metrics for as long as the process lives.
    """
    return not thread.daemon or any(owner(f.f_code.co_filename) == "torch" for f in stack_of(top))


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_stdlib(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] in sys.stdlib_module_names
