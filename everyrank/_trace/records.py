"""What a rank reports about its communication.

Records carry their own source text, and no instant in them means anything on another rank.
"""

import functools
import math
from collections.abc import Iterable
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
    """A message's. For collectives, 1 is a group's second backend, whose order is its own."""
    world: int = 0
    """How often the ranks have made their default group again, which starts the names afresh."""


class _Many(tuple[int, ...]):
    """A plain tuple would hash every rank again at each look-up."""

    @functools.cached_property
    def hashed(self) -> int:
        return hash(tuple(self))

    def __hash__(self) -> int:
        return self.hashed


def as_ranks(ranks: Iterable[int]) -> tuple[int, ...]:
    listed = tuple(ranks)
    return listed if len(listed) <= 64 else _Many(listed)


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
    """What the shapes don't say: the FSDP unit whose parameters these are, the gradients that
    FSDP leaves out, or an unusual layout."""

    def essence(self) -> "Terms":
        """Leave out what a backend never sees: shapes, and the lists given to ``new_group``."""
        tensors = tuple([(dtype, (math.prod(shape),)) for dtype, shape in self.tensors])
        return self._replace(tensors=tensors, members=None)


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
    on_device: bool = False
    """Whether its tensors are on an accelerator, whose backend may only queue it."""
    start: float = 0.0
    end: float | None = None
    timeout: float | None = None
    """The seconds that the program gave this call, or the wait for it."""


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
    stalled_for: float = 0.0
    """For how many seconds it has waited, or else stood at one instruction."""
    at_work: bool = False
    """Whether one of its threads does something that ending the job could lose."""
    timeout: float | None = None
    """The seconds after which its wait gives up, if the program chose fewer than the default."""
    signalled: bool = False
    """Whether it has lately got SIGINT or SIGTERM."""
    queued: bool = False
    """Whether it is the rank's device that waits. The host may still use the CPU's backend."""
    held: set[tuple[Series, int]] = field(default_factory=set)
    """What the host has issued, and the device can't start until its wait is over."""
    refused: Op | None = None
    """An operation that was held back because a peer's differs."""
    dropped: Op | None = None
    """A message whose handle the program let go of without waiting."""
    unreliable: bool = False
    """Whether it has lost count, as when it joins a default group under another rank."""
    full: bool = False
    """Whether it has so many series that it counts no new one."""
    without_gradient: list[str] = field(default_factory=list)
    """The parameters that a DDP model still waits for, after a backward pass that is over."""
    returned: bool = False
    ending: str = ""
    """In a job that is watched from inside, how it left: "process", "group", or "connection" if it
    failed only because a peer had gone."""
    raised: str = ""
    """The exception that it left with."""
    at: Site | None = None
    history: list[Op] | None = None
    """The latest and all unfinished operations. Like source text, sent only on request."""
    answers: int | None = None
    """The number of that request."""

    @property
    def interrupted(self) -> bool:
        """Whether it was told to stop. Ranks that then wait for it have done nothing wrong."""
        return self.signalled or self.raised.startswith("KeyboardInterrupt")

    @functools.cached_property
    def counts(self) -> dict[Series, int]:
        return dict(self.begun)
