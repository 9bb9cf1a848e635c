"""The exceptions that ``launch`` raises, and how to know one that only follows from another."""

import itertools
import os
import re
import traceback
from typing import Any

# How the backends report that a peer has gone.
_PEER_GONE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|Connection refused|Socket closed"
    r"|remote process exited|ncclRemoteError"
)


class _Explained(RuntimeError):
    """An error whose message says all, and which our own frames would only push off the screen."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback."""
        lines = "".join(traceback.format_exception_only(self)).splitlines()
        package = os.path.dirname(os.path.dirname(__file__)) + os.sep
        frames = traceback.extract_tb(self.__traceback__)
        if callers := list(itertools.takewhile(lambda f: package not in f.filename, frames)):
            lines += ["", f"Launched by line {callers[-1].lineno}: {callers[-1].line}"]
        return lines


class RankError(_Explained):
    """A rank raised an exception, exited or crashed.

    The message holds that rank's traceback. The exception itself, if it can be pickled, is this
    one's ``__cause__``.
    """

    __module__ = "everyrank"

    rank: int
    """The rank that failed first."""
    raised: str | None
    """The name of its exception's class, or None if its process ended without one."""
    reason: str
    """That exception's own message."""

    def __init__(
        self, message: str, rank: int, raised: str | None = None, reason: str = ""
    ) -> None:
        super().__init__(message)
        self.rank, self.raised, self.reason = rank, raised, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.rank, self.raised, self.reason)


class DeadlockError(_Explained):
    """The ranks can no longer make progress, or their calls don't match.

    The message says where each rank is, where they first disagree, and the likely cause.
    """

    __module__ = "everyrank"

    culprits: tuple[int, ...] = ()
    """The ranks that left the common sequence of calls, if the evidence shows which."""


class JobTimeout(DeadlockError, TimeoutError):
    """A job ran past its ``timeout``. Whether it hung is unknown, so either handler catches it."""


class DumpError(ValueError):
    """A folder of records or dumps has nothing to explain. The message says what to do."""


class NoRoomError(ValueError):
    """This machine can't hold so many ranks. ``problem`` goes on from their number."""

    def __init__(self, world_size: int, problem: str) -> None:
        super().__init__(world_size, problem)
        self.world_size, self.problem = world_size, problem

    def __str__(self) -> str:
        return f"world_size={self.world_size} {self.problem}"


def working_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError as error:
        problem = "The working directory has been deleted. Change to one that exists."
        raise FileNotFoundError(error.errno, problem) from None


def follows_from_a_peer(error: BaseException | None) -> bool:
    """Look down the whole chain, since the reader's code may wrap the backend's error."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        text = "".join(traceback.format_exception_only(error))
        if isinstance(error, RuntimeError) and _PEER_GONE.search(text):
            return True
        error = error.__cause__ or error.__context__
    return False
