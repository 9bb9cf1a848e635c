"""Interrupt all ranks after the same collective, so that their group can still be used.

Each rank holds back its next operation and says how far it is. Those that are behind catch up with
the furthest, and only then does each get its ``KeyboardInterrupt``.
"""

import _thread
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator

from everyrank._base.channel import Channel, wait_until
from everyrank._trace.call_log import CallLog
from everyrank._trace.records import Op, Series
from everyrank._trace.sites import THREAD_NAME

PATIENCE_SECONDS = 5.0


class Interrupter:
    def __init__(self, call_log: CallLog, channel: Callable[[], Channel]) -> None:
        self.call_log, self.channel = call_log, channel
        self.running, self.absent = False, set[int]()
        self.limits: dict[Series, int] | None = None
        call_log.gate = self._gate
        signal.signal(signal.SIGINT, self._raise)
        threading.Thread(target=self._run, name=THREAD_NAME, daemon=True).start()

    @contextlib.contextmanager
    def during(self, absent: list[int]) -> Iterator[None]:
        self.absent, self.limits, self.running = set(absent), None, True
        try:
            yield
        finally:
            self.running, self.absent = False, set()

    def _raise(self, *_: object) -> None:
        if self.running:
            self.running = False
            raise KeyboardInterrupt

    def _gate(self, op: Op) -> bool:
        if needed := self.absent.intersection(op.series.ranks):
            raise RuntimeError(
                f"{op.name} needs rank {min(needed)} too, which is not running this code. Run it "
                "on all ranks."
            )
        limits = self.limits
        return limits is None or self.call_log.counts.get(op.series, 0) < limits.get(op.series, 0)

    def _run(self) -> None:
        answered = None
        while True:
            time.sleep(0.1)
            if (channel := self.channel()) is not answered and channel.has("interrupt"):
                answered = channel
                self._interrupt(channel)

    def _interrupt(self, channel: Channel) -> None:
        log, ranks = self.call_log, range(self.call_log.world_size)
        with log.lock:
            self.limits = {}
            counts = list(log.counts.items())
        channel.post(f"{log.rank}.counts", counts)
        wait_until(lambda: channel.has_all("counts", ranks), PATIENCE_SECONDS)
        limits: dict[Series, int] = {}
        for theirs in channel.gather("counts", ranks, list[tuple[Series, int]]).values():
            for series, count in theirs:
                if log.rank in series.ranks:
                    limits[series] = max(count, limits.get(series, 0))
        self.limits = limits

        def is_level() -> bool:
            return all(log.counts.get(s, 0) >= n for s, n in limits.items()) and not log.waiting

        if wait_until(lambda: not self.running or is_level(), PATIENCE_SECONDS) and self.running:
            if hasattr(signal, "pthread_kill"):  # This also ends a sleep.
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            else:
                _thread.interrupt_main()
        channel.post(f"{log.rank}.interrupted")
