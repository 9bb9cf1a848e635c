"""Put a rank's exception or death into words."""

import ast
import bdb
import os
import signal
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, TracebackType

from everyrank._base.errors import RankError, follows_from_a_peer
from everyrank._trace import sites

_MACHINERY = (os.path.dirname(__file__), sites.__file__)

# How long a "connection closed" waits for the failure that caused it to be reported.
CAUSE_SECONDS = 3.0

_PEER_HINT = (
    "A closed connection usually means that another rank left the group while this one still "
    "needed it. Look for an early destroy_process_group(), or a rank that ended."
)

_HINTS = {
    "default process group twice": "launch has already created the process group: drop that call.",
    "MASTER_ADDR expected": "launch's ranks have no MASTER_ADDR: call init_distributed() instead.",
}


@dataclass(frozen=True)
class Failure:
    rank: int
    what: str
    """Completes the sentence "Rank 1 of 2 ..."."""
    detail: str
    raised: str | None = None
    reason: str = ""
    consequence: bool = False
    """Whether this is only how a peer's failure looks from here."""
    earlier: int = -1
    """How many other ranks had reported a failure by then. A death comes before them all."""

    def as_error(self, world_size: int, reword: Callable[[str], str] = str) -> RankError:
        report = f"Rank {self.rank} of {world_size} {self.what}\n\n{self.detail}".strip()
        return RankError(reword(report), self.rank, self.raised, self.reason)


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith((*_MACHINERY, ast.__file__))


def own_frames(error: BaseException) -> TracebackType | None:
    frames = error.__traceback__
    while frames and is_ours(frames.tb_frame):
        frames = frames.tb_next
    return frames


def describe_exception(rank: int, error: BaseException, earlier: int = 0) -> Failure:
    report = traceback.TracebackException(type(error), error, own_frames(error))
    detail, text = "".join(report.format()).rstrip(), "".join(report.format_exception_only())
    detail += "".join(f"\n\n{hint}" for symptom, hint in _HINTS.items() if symptom in text)
    consequence = not isinstance(error, SystemExit) and follows_from_a_peer(error)
    if consequence:
        detail += f"\n\n{_PEER_HINT}"
    what = "raised " + next(line for line in text.splitlines() if not line.startswith(" "))
    if isinstance(error, SystemExit):
        what = f"called sys.exit({error.code!r}). To leave a launched function, return from it."
    elif isinstance(error, bdb.BdbQuit):
        what, detail = "was stopped from its debugger.", ""
    return Failure(rank, what, detail, type(error).__name__, str(report), consequence, earlier)


def describe_exit(rank: int, code: int, stack: str) -> Failure:
    """Describe a rank whose process ended while its function was still running."""
    if code >= 0:
        return Failure(rank, f"exited with code {code} before its function returned.", stack)
    name = next((s.name for s in signal.Signals if s == -code), f"signal {-code}")
    reason = {
        "SIGKILL": " If you didn't kill it, the system probably ran out of memory.",
        "SIGSEGV": " Native code crashed.",
        "SIGABRT": " Native code gave up: its message, if any, is in the output above.",
    }.get(name, "")
    hidden = (*_MACHINERY, "<string>")
    own = [line for line in stack.splitlines() if not any(name in line for name in hidden)]
    shown = "\n".join(own).partition("\nExtension modules")[0].strip()
    return Failure(rank, f"was killed by {name}.{reason}", shown)
