"""Keep a rank's operations, its spans and where its time goes."""

from collections import deque
from typing import NamedTuple

from everyrank._trace.call_log import CallLog, Span
from everyrank._trace.events import Event, events_of
from everyrank._trace.records import Op
from everyrank._trace.sampler import Sampler
from everyrank._trace.time_use import TimeUse


class Recording(NamedTuple):
    events: list[Event]
    time_use: TimeUse


class Recorder:
    """It keeps the latest ``most`` of each. One that was at work already gets them afterwards."""

    def __init__(self, log: CallLog, most: int | None = None) -> None:
        self.log = log
        self.ops, self.spans = deque[Op](maxlen=most), deque[Span](maxlen=most)
        with log.lock:
            self.outer = log.recorded, log.spans
            log.recorded, log.spans = self.ops, self.spans
        self.sampler = Sampler(log)

    def stop(self) -> None:
        self.sampler.stop()
        with (log := self.log).lock:
            if log.recorded is self.ops:
                log.recorded, log.spans = self.outer
                if log.recorded is not None:
                    log.recorded.extend(self.ops)
                    log.spans.extend(self.spans)

    def recording(self) -> Recording:
        with self.log.lock:
            ops, spans = list(self.ops), list(self.spans)
        return Recording(events_of(self.log.rank, ops, spans), self.sampler.time_use())
