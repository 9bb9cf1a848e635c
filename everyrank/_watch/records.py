"""What a rank reports about its communication.

Records carry their own source text, and no instant in them means anything on another rank.
"""

import functools
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class Series(NamedTuple):
    """A sequence of operations that its ranks must all make: their n-th calls belong together."""

    kind: Literal["collective", "message", "new_group", "monitored"]
    group: str
    """PyTorch's name for the group. The default group is "0"."""
    ranks: tuple[int, ...]
    """Global ranks. For messages, the sender and then the receiver."""
    tag: int = 0
    world: int = 0
    """How often the ranks have made their default group again, which starts the names afresh."""


ANY_RANK = -1


class Terms(NamedTuple):
    """What the ranks of one operation must agree on."""

    operation: str
    tensors: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """Each one's dtype and shape."""
    reduction: str | None = None
    root: int | None = None
    members: tuple[int, ...] | None = None
    """The ranks of a group that is being made."""
    subject: str | None = None
    """The FSDP unit whose parameters these are."""


class Guard(NamedTuple):
    """A statement that decides whether a line is reached."""

    kind: str
    """The line is in its ``if``, ``else`` or ``either`` branch, in a ``loop`` or a ``fixed loop``,
    or has its errors ``caught``. Or the statement may ``skip`` the line, or ``leave`` its loop."""
    line: int
    text: str


class Frame(NamedTuple):
    file: str
    line: int
    text: str = ""
    guards: tuple[Guard, ...] = ()


class Site(NamedTuple):
    """A line of the reader's, and what it led to."""

    file: str
    line: int
    function: str | None = None
    """The function of ``torch.distributed`` that was called."""
    through: str | None = None
    """The part of PyTorch that called it, if the reader didn't."""
    text: str = ""
    stack: tuple[Frame, ...] = ()
    """All of the reader's frames, from the outermost to this one."""


@dataclass(slots=True)
class Op:
    name: str
    series: Series
    terms: Terms
    group_ranks: tuple[int, ...]
    site: Site | None = None
    bytes: int = 0
    peer: int | None = None
    shares: list[tuple[tuple[int, int], int]] = field(default_factory=list)
    """For all-to-all, the elements that this rank expects to go from one rank to another."""
    index: int = 0
    """Its place in its series."""
    order: int = 0
    """Its place among all that this rank did."""
    in_thread: bool = False
    """Whether a Python thread other than the main one made it."""
    start: float = 0.0
    end: float | None = None


@dataclass
class State:
    """One rank at one moment."""

    begun: list[tuple[Series, int]]
    """How many operations of each series it has begun."""
    broken: set[Series]
    """Where an operation has raised, after which counts mean nothing."""
    rejected: set[tuple[Series, int]] = field(default_factory=set)
    """Calls that the backend refused before sending anything."""
    open_to_any: set[Series] = field(default_factory=set)
    """Where it has an unfinished receive from any rank."""
    waits: list[Op] = field(default_factory=list)
    """It goes on when one of these ends."""
    blocked_for: float = 0.0
    """For how many seconds none of its threads could do anything else."""
    refused: Op | None = None
    """An operation that was held back because a peer's differs."""
    dropped: Op | None = None
    """A message whose handle the program let go of without waiting."""
    renumbered: bool = False
    """Whether it joined a default group under another rank. Peers can't tell, so nothing holds."""
    without_gradient: list[str] = field(default_factory=list)
    """The parameters that a DDP model still waits for, after a backward pass that is over."""
    returned: bool = False
    at: Site | None = None
    history: list[Op] | None = None
    """The latest and all unfinished operations. Like source text, sent only on request."""
    answers: int | None = None
    """The number of that request."""

    @functools.cached_property
    def counts(self) -> dict[Series, int]:
        return dict(self.begun)
