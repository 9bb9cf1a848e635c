"""Follow the ranks' reports, and call an end to a job that can't finish."""

import time

from everyrank._base.channel import Channel, wait_until
from everyrank._base.errors import DeadlockError, JobTimeout
from everyrank._guard.packing import gather_states
from everyrank._hangs import Fault, Finding, explain_fault, explain_timeout, find_fault
from everyrank._hangs.wording import positions
from everyrank._trace.records import State

_LOOK_EVERY = 0.05
# Once a fault is certain, ranks that are still moving get this long to reach a place to wait.
_SETTLE_SECONDS = 2.0


def deadlock_error(finding: Finding) -> DeadlockError:
    error = DeadlockError(finding.text)
    error.culprits = finding.culprits
    return error


class OutsideGuard:
    def __init__(
        self, channel: Channel, world_size: int, explain: bool, timeout: float | None
    ) -> None:
        self.channel, self.world_size = channel, world_size
        self.explain, self.timeout = explain, timeout
        self.states: dict[int, State] = {}
        self.began = self.looked = self.asked = time.monotonic()
        self.question = 0
        self.in_doubt_since: float | None = None

    def verdict(self, ended: bool) -> DeadlockError | None:
        """Return the error to end the job with, if there is one yet.

        When all ranks have ``ended``, the job is sound unless ``in_doubt_since`` is set afterwards.
        """
        now = time.monotonic()
        late = not ended and self.timeout is not None and now - self.began > self.timeout
        if not ended and (now - self.looked < _LOOK_EVERY or not (self.explain or late)):
            return None
        self.looked = now
        self.states |= gather_states(self.channel, range(self.world_size))
        fault = find_fault(self.states) if self.explain else None
        if fault is None and not late:
            if self.in_doubt_since:  # The reader's own timeout expired, and they carried on.
                self.in_doubt_since = None
                self.channel.take("question")
            return None
        if self.in_doubt_since is None:
            self.in_doubt_since = now
            self._ask()
        if fault and not self._stuck_together(fault):
            fault = None
            if not late:
                return None
        settled = [
            state
            for state in self.states.values()
            if state.history is not None and (state.returned or state.blocked_for or not fault)
        ]
        if len(settled) < self.world_size and now - self.in_doubt_since < _SETTLE_SECONDS:
            return None
        if fault is not None:
            return deadlock_error(explain_fault(fault, self.states, self.world_size))
        assert self.timeout is not None
        return JobTimeout(explain_timeout(self.timeout, self.states, self.world_size))

    def whereabouts(self) -> str:
        """Say where each rank is, or nothing if none has begun."""
        ranks = range(self.world_size)
        self._ask()

        def all_answered() -> bool:
            self.states |= gather_states(self.channel, ranks)
            return sum(each.answers == self.question for each in self.states.values()) == len(ranks)

        wait_until(all_answered, _SETTLE_SECONDS)
        self.channel.take("question")
        return positions(self.states, ranks) if self.states else ""

    def _ask(self) -> None:
        """Have every rank report all that it knows."""
        self.question += 1
        self.asked = time.monotonic()
        self.channel.post("question", self.question)

    def _stuck_together(self, fault: Fault) -> bool:
        """Reports are not simultaneous, and ranks may have no clock in common.

        But one that has seen our question, and had been blocked for longer than the question is
        old, was blocked when we asked it.
        """
        stuck = [self.states[rank] for rank in fault.stuck]
        if any(state.answers != self.question for state in stuck):
            return False
        if all(state.blocked_for >= time.monotonic() - self.asked for state in stuck):
            return True
        self._ask()
        return False
