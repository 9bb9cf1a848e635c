"""What a supervisor and its ranks leave for each other in their private folder.

Files need no port, work on every platform, hold any amount of output without blocking a rank,
and move a large tensor much faster than a pipe does. A star marks a record of the folder's channel.

===================  ==========  ===================================================
file                 written by  holds
===================  ==========  ===================================================
``spec``             caller      a pickled ``Spec``
``wanted`` *         caller      nothing: who takes it starts the job, or cancels it
``store, calls``     ranks       where they meet, and compare their operations
``N.out, N.err``     rank N      what it prints
``N.crash``          rank N      its stack, after a fatal signal
``N.pid, N.exit`` *  server      the rank's process id, and its exit code
``N.afterwards`` *   rank N      ``Afterwards``, if it was spawned and may be reused
``running`` *        caller      nothing: the server takes it when no rank is left
``K/call``           caller      the function and the arguments of call number K
``K/texts``          caller      the text of each of the reader's own modules
``X.asked``          a rank      a ``Question`` about those, which ``X.told`` answers
``K/request`` *      caller      a ``Request``
``K/N.result``       rank N      its return value, or its exception
``K/N.done`` *       rank N      its ``Recording``, if any, once it has returned
``K/N.failed`` *     rank N      a ``Failure``
``K/prompt`` *       a rank      its debugger's ``Prompt``, while it holds ``K/turn``
``K/answer`` *       caller      an ``Answer``
``K/N.debug`` *      caller      that it wants a post-mortem, until that is over
``K/interrupt`` *    caller      that living ranks are to stop: see ``interrupts``
``N.bell`` *         rank N      a port, on which a datagram wakes it for the next call
===================  ==========  ===================================================

The explainer's monitors and its guard use each call's channel too.
"""

from dataclasses import dataclass, field

from everyrank._launch.devices import Setup
from everyrank._launch.output.logs import Setting
from everyrank._launch.surroundings import Surroundings
from everyrank.accelerator import Place


@dataclass(frozen=True)
class Spec:
    """What a rank needs in order to look like a copy of the caller."""

    ranks: list[tuple[Place, Setup]]
    threads: int
    surroundings: Surroundings
    explain: bool
    lives: bool
    """The ranks serve the reader's own calls, and outlast an exception."""
    notebook: bool
    redraws: bool
    has_terminal: bool


@dataclass(frozen=True)
class Request:
    record: bool
    last: bool
    """If so, the rank waits for its threads and runs its exit handlers before it reports."""
    loggers: list[Setting] = field(default_factory=list)
    absent: list[int] = field(default_factory=list)
    """Ranks that sit this call out."""
