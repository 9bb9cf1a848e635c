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

from everyrank._base.channel import StoreChannel
from everyrank._guard import interrupts
from everyrank._guard.link import Link
from everyrank._guard.monitor import Monitor
from everyrank._guard.packing import ranks_text
from everyrank._hangs import Finding
from everyrank._trace.call_log import CallLog
from everyrank._trace.recorder import Recorder
from everyrank._trace.records import State
from everyrank._trace.time_use import TimeUse

# The answer of a rank that has left holds for every question.
FINAL = 2**62


@dataclass
class Extras:
    time_use: TimeUse | None
    groups: list[str]
    events: list[tuple[str, int, int, float, float, int | None]]
    """The fields of each ``Event`` after its rank, with an index for its group."""


class Responder:
    def __init__(self, link: Link, call_log: CallLog, recorder: Recorder | None) -> None:
        self.link, self.call_log, self.recorder = link, call_log, recorder
        self.tick = min(1.0, max(0.2, call_log.world_size / 1024))
        self.monitor = Monitor(call_log, link, self.tick)
        self.answered = 0
        self.latest: State | None = None
        """As of the last look, unless the rank is moving."""
        self.verdict: Finding | None = None
        self.closed = self.has_left = self.signalled = False
        self.host = f"{socket.gethostname()}, process {os.getpid()}"
        link.tell(lambda store: StoreChannel(store).post(f"{call_log.rank}.host", self.host))

    def serve(self) -> None:
        link, monitor = self.link, self.monitor
        with monitor.posting:
            self.signalled = interrupts.are_recent()
            moved = self.has_left or monitor.has_moved()
            self.latest = None if moved else monitor.look(None, moved)
            if self.closed or (question := link.read("question", int) or 0) == self.answered:
                return
            self.verdict, self.closed = link.read("verdict", Finding), link.has("closed")
            if self.call_log.comparing and link.has("let go"):
                self.call_log.stop_comparing()
            if not (self.has_left or self.verdict or self.closed):
                monitor.thorough = (link.read("thorough", int) or 0) > self.answered
                self._post(monitor.look(question, moved), monitor.thorough)
            self.answered = question

    def leave(self, state: State) -> None:
        with self.monitor.posting:
            self.has_left, self.signalled = True, interrupts.are_recent()
            self._post(state, self.recorder is not None)

    def _post(self, state: State, with_extras: bool) -> None:
        if with_extras:
            self.link.post(f"{self.call_log.rank}.extras", self._extras())
        state.signalled = self.signalled
        self.monitor.post(state)
        self.link.post(f"{self.call_log.rank}.answers", state.answers)

    def _extras(self) -> Extras:
        events, time_use = self.recorder.recording() if self.recorder else ([], None)
        groups: dict[tuple[int, ...], int] = {}
        rows = [
            (e.name, groups.setdefault(e.group, len(groups)), e.bytes, e.start, e.end, e.peer)
            for e in events
        ]
        return Extras(time_use, list(map(ranks_text, groups)), rows)
