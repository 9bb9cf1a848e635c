"""One rank's side of the talk: it says nothing until it is asked, or until it leaves.

=====================  ==========================================================================
key                    holds
=====================  ==========================================================================
``question``           a number that grows when there is something to answer or to read
``thorough``           the number of the last question that wants each rank's ``Extras`` too
``verdict``            the ``Finding`` that ends the job
``let go``             nothing: a mismatch was reported, and no call is held back any more
``closed``             nothing: rank 0 is about to leave, and the store with it
``N.state, N.extras``  rank N's last answer, or what it left behind
``N.answers``          the number of the question that those answer
``N.host``             its machine and process
=====================  ==========================================================================
"""

import os
import socket
from dataclasses import dataclass

from everyrank._watch.channel import StoreChannel
from everyrank._watch.events import events_of
from everyrank._watch.inside import interrupts
from everyrank._watch.inside.link import Link
from everyrank._watch.judge import Finding
from everyrank._watch.ledger import Ledger
from everyrank._watch.monitor import Monitor
from everyrank._watch.pace import Pace
from everyrank._watch.packing import ranks_text
from everyrank._watch.records import State
from everyrank._watch.sampler import Sampler

# The answer of a rank that has left holds for every question.
FINAL = 2**62


@dataclass
class Extras:
    pace: Pace | None
    groups: list[str]
    events: list[tuple[str, int, int, float, float, int | None]]
    """The fields of each ``Event`` after its rank, with an index for its group."""


class Desk:
    def __init__(self, link: Link, ledger: Ledger, sampler: Sampler | None, traced: bool) -> None:
        self.link, self.ledger, self.sampler, self.traced = link, ledger, sampler, traced
        self.tick = min(1.0, max(0.2, ledger.world_size / 1024))
        self.monitor = Monitor(ledger, link, self.tick)
        self.answered = 0
        self.latest: State | None = None
        """As of the last look, unless the rank is moving."""
        self.verdict: Finding | None = None
        self.closed = self.has_left = self.signalled = False
        self.host = f"{socket.gethostname()}, process {os.getpid()}"
        link.tell(lambda store: StoreChannel(store).post(f"{ledger.rank}.host", self.host))

    def serve(self) -> None:
        link, monitor = self.link, self.monitor
        with monitor.posting:
            self.signalled = interrupts.are_recent()
            moved = self.has_left or monitor.has_moved()
            self.latest = None if moved else monitor.look(None, moved)
            if self.closed or (question := link.read("question", int) or 0) == self.answered:
                return
            self.verdict, self.closed = link.read("verdict", Finding), link.has("closed")
            if self.ledger.comparing and link.has("let go"):
                self.ledger.stop_comparing()
            if not (self.has_left or self.verdict or self.closed):
                monitor.thorough = (link.read("thorough", int) or 0) > self.answered
                self._post(monitor.look(question, moved), monitor.thorough)
            self.answered = question

    def leave(self, state: State) -> None:
        with self.monitor.posting:
            self.has_left, self.signalled = True, interrupts.are_recent()
            self._post(state, self.sampler is not None)

    def _post(self, state: State, with_extras: bool) -> None:
        if with_extras:
            self.link.post(f"{self.ledger.rank}.extras", self._extras())
        state.signalled = self.signalled
        self.monitor.post(state)
        self.link.post(f"{self.ledger.rank}.answers", state.answers)

    def _extras(self) -> Extras:
        book = self.ledger
        with book.lock:
            ops, spans = (list(book.recorded or ()), list(book.spans)) if self.traced else ((), ())
        groups: dict[tuple[int, ...], int] = {}
        rows = [
            (e.name, groups.setdefault(e.group, len(groups)), e.bytes, e.start, e.end, e.peer)
            for e in events_of(book.rank, ops, spans)
        ]
        pace = self.sampler.pace() if self.sampler else None
        return Extras(pace, list(map(ranks_text, groups)), rows)
