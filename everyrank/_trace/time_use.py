"""What a rank reports about where its time goes. It holds durations and its own source text."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Activity = Literal["work", "input", "collective", "message"]
"""The last two are waits, for that kind of operation."""


class Spot(NamedTuple):
    """Something that a rank does, and the innermost line of the reader's on which it does it."""

    activity: Activity
    file: str = ""
    function: str = ""
    line: int = 0
    text: str = ""
    within: str = ""
    """The function of a library other than PyTorch, such as a trainer, that this line led to."""


class Flight(NamedTuple):
    """How long one collective took on one rank, from its call to its end."""

    key: int
    """The same on all of its ranks."""
    ranks: int
    seconds: float


@dataclass
class TimeUse:
    """One rank's time, without its start-up and its last moments."""

    samples: int = 0
    rounds: int = 0
    """How many of the samples found that it had communicated since the one before."""
    spots: list[tuple[Spot, float]] = field(default_factory=list)
    """Seconds at each. Those that took little share a spot with no line."""
    starved: float = 0.0
    """The seconds of work and input for which it was ready to run, but had no processor."""
    flights: list[Flight] = field(default_factory=list)
    """Some of its collectives. The ranks of a group pick the same ones."""
    queued: bool = False
    """Whether its backend only queues. A wait then includes the device's own work."""
    syncs: int = 0
    """How often DDP all-reduced each gradient for a usual optimizer step, or 0 if unknown."""
