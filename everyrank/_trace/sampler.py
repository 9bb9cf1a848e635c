"""A thread in each rank that notes, many times a second, what the main thread is doing.

Nothing marks a program's steps, so progress is counted in rounds: samples that find a new
operation in the log. Start-up holds few of them however long it takes, so leaving out the first
rounds leaves it out.
"""

import contextlib
import itertools
import linecache
import math
import os
import random
import threading
import zlib
from collections import defaultdict, deque
from dataclasses import dataclass, field

from everyrank._torch import source
from everyrank._trace import queued
from everyrank._trace.activity import Position, Scheduler, position
from everyrank._trace.call_log import CallLog, now
from everyrank._trace.records import Op
from everyrank._trace.sites import THREAD_NAME, file_names, other_threads
from everyrank._trace.time_use import Activity, Flight, Spot, TimeUse

# A short job needs its samples soon, and a long one needs them cheap. So the interval is a
# hundredth of the time for which the rank has been communicating, within these bounds.
_OFTEN, _SELDOM, _WHILE_QUIET = 0.01, 0.2, 0.05
# Start-up is the first quarter of the rounds, within these bounds.
_LEAST_START_UP, _MOST_START_UP = 3, 1000
# The last rounds are often a final save and the barrier after it.
_WINDING_DOWN = 2
_SETTING_UP = (source.DDP_CONSTRUCTOR, source.STATE_DICT)
_ENDS_UNSEEN = (source.DDP_BACKWARD, source.DDP_BUFFERS, source.DDP_FORWARD)
_MOST_SPOTS, _REPORTED_SPOTS, _FLIGHTS = 1000, 32, 128


@dataclass
class _Tally:
    spots: defaultdict[Spot, float] = field(default_factory=lambda: defaultdict(float))
    samples: int = 0
    rounds: int = 0
    starved: float = 0.0

    def note(self, spot: Spot, seconds: float) -> None:
        has_room = spot in self.spots or len(self.spots) < _MOST_SPOTS
        self.spots[spot if has_room else Spot(spot.activity)] += seconds

    def add(self, other: "_Tally", sign: int = 1) -> "_Tally":
        for spot, seconds in other.spots.items():
            self.note(spot, sign * seconds)
        self.samples += sign * other.samples
        self.rounds += sign * other.rounds
        self.starved += sign * other.starved
        return self


class Sampler:
    def __init__(self, call_log: CallLog) -> None:
        self.call_log = call_log
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._begun, self._rounds, self._queued = call_log.begun, 0, False
        self._total, self._recent = _Tally(), deque([_Tally()])
        self._marks: list[_Tally] = []
        """The total as it was at each round where start-up may later be taken to end."""
        self._communicating: set[tuple[str, int]] = set()
        self._flights = _Flights()
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        with contextlib.suppress(RuntimeError):  # The process may have no threads left.
            self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join()

    def time_use(self) -> TimeUse:
        with self.call_log.lock:
            steps = self.call_log.steps_by_syncs.copy()
        syncs = max(steps, key=steps.__getitem__, default=0)
        with self._lock:
            if not self._marks:
                return TimeUse(queued=self._queued, syncs=syncs)
            start = min(self._marks, key=lambda mark: abs(mark.rounds - self._rounds / 4))
            tally = _Tally().add(self._total).add(start, -1)
            flights = self._flights.between(start.rounds, self._total.rounds)
        spots: defaultdict[Spot, float] = defaultdict(float)
        for place, spot in enumerate(sorted(tally.spots, key=lambda spot: -tally.spots[spot])):
            if (seconds := tally.spots[spot]) > 1e-6:
                spots[_quoted(spot) if place < _REPORTED_SPOTS else Spot(spot.activity)] += seconds
        starved = max(tally.starved, 0.0)
        listed = list(spots.items())
        return TimeUse(tally.samples, tally.rounds, listed, starved, flights, self._queued, syncs)

    def _run(self) -> None:
        with contextlib.suppress(Exception):  # The job matters more than its summary.
            queued.follow_the_device()
            # Even intervals could keep step with the loop. The global generator is the program's.
            jitter, scheduler, last = random.Random(), Scheduler(), now()
            interval, active, quiet = _WHILE_QUIET, 0.0, math.inf
            while not self._stopped.wait(interval * jitter.uniform(0.5, 1.5)):
                before, last, rounds = last, now(), self._rounds
                self._sample(scheduler, seconds := last - before)
                quiet = quiet + seconds if rounds == self._rounds else 0.0
                active += seconds if quiet < 1 else 0.0
                interval = min(max(active / 100, _OFTEN if quiet < 1 else _WHILE_QUIET), _SELDOM)

    def _sample(self, scheduler: Scheduler, seconds: float) -> None:
        main = threading.main_thread().ident or 0
        with other_threads() as frames:
            awaited = self.call_log.waiting.get(main)
            at = position(frames.get(main), self._communicating)
        activity = self._activity(at, awaited, scheduler)
        starved, fresh = scheduler.advance(seconds), self._fresh()
        with self._lock:
            tally = self._recent[-1]
            tally.note(Spot(activity, at.file, at.function, at.line, within=at.within), seconds)
            tally.samples += 1
            if activity in ("work", "input"):
                tally.starved += starved
            if fresh:
                self._next_round(fresh)

    def _activity(self, at: Position, awaited: list[Op] | None, scheduler: Scheduler) -> Activity:
        if not awaited and (awaited is not None or at.may_wait or self._queued):
            unfinished = self.call_log.unfinished()
            # Where the backend only queues, the host blocks later, on any line, and may spin there.
            on_device = [op for op in unfinished if op.on_device]
            if unfinished and not on_device and awaited is None:
                unfinished = unfinished if at.may_wait and scheduler.is_asleep() else []
            awaited = on_device or unfinished
        if awaited:
            return "message" if awaited[0].series.kind == "message" else "collective"
        return "input" if at.fetching else "work"

    def _fresh(self) -> list[Op]:
        """Return the operations begun since the last sample, except those that set things up."""
        if self.call_log.begun == self._begun:
            return []
        with self.call_log.lock:
            count, self._begun = self.call_log.begun - self._begun, self.call_log.begun
            ops = list(itertools.islice(reversed(self.call_log.latest), count))
        return [
            op
            for op in ops
            if op.series.kind != "new_group" and not (op.site and op.site.through in _SETTING_UP)
        ]

    def _next_round(self, fresh: list[Op]) -> None:
        self._rounds += 1
        self._queued = self._queued or any(op.on_device for op in fresh)
        if (site := fresh[0].site) and len(self._communicating) < _MOST_SPOTS:
            self._communicating.update((frame.file, frame.line) for frame in site.stack)
        if self.call_log.recorded is None:  # Then it learns late that DDP's calls have ended.
            fresh = [op for op in fresh if not (op.site and op.site.through in _ENDS_UNSEEN)]
        self._flights.pick(fresh, self._rounds)
        self._recent[-1].rounds = 1
        self._recent.append(_Tally())
        if len(self._recent) > _WINDING_DOWN + 1:
            self._total.add(self._recent.popleft())
            due = self._marks[-1].rounds * 1.2 if self._marks else _LEAST_START_UP
            if due <= self._total.rounds <= _MOST_START_UP:
                self._marks.append(_Tally().add(self._total))


class _Flights:
    """The collectives with the smallest hashes, so that ranks pick alike without a word."""

    def __init__(self) -> None:
        self.picked: dict[int, tuple[int, Op]] = {}
        self.bound = 2**32

    def pick(self, ops: list[Op], round_: int) -> None:
        for op in ops:
            series = op.series
            if series.kind == "collective" and len(series.ranks) > 1:
                name = f"{op.index} {series.group} {series.ranks[0]} {series.world}"
                if (key := zlib.crc32(name.encode())) < self.bound:
                    self.picked[key] = round_, op
        if len(self.picked) > _FLIGHTS:
            self.bound, *_ = dropped = sorted(self.picked)[_FLIGHTS:]
            for key in dropped:
                del self.picked[key]

    def between(self, first: int, last: int) -> list[Flight]:
        return [
            Flight(key, len(op.group_ranks), round(op.end - op.start, 6))
            for key, (round_, op) in self.picked.items()
            if first < round_ <= last and op.end
        ]


def _quoted(spot: Spot) -> Spot:
    text = linecache.getline(spot.file, spot.line).strip()[:200]
    return spot._replace(file=file_names.get(spot.file) or os.path.basename(spot.file), text=text)
