"""One rank's account of the operations that it has begun, and of those that it waits for."""

import contextlib
import sys
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from everyrank._torch.c10d import sender_of
from everyrank._trace import queued
from everyrank._trace.records import ANY_RANK, Op, Series

_REMEMBERED = 200
# A job that runs for a week may make any number of groups, tags and calls that nobody waits for.
MOST_SERIES = MOST_PENDING = 4096


def _epoch() -> float:
    """Read the wall clock just as it ticks, which on Windows is only every 16 ms."""
    before = time.time()
    for _ in range(1_000_000):  # A test may have frozen it.
        if (wall := time.time()) != before:
            break
    return wall - time.perf_counter()


_EPOCH = _epoch()


def now() -> float:
    """Fine-grained like perf_counter, yet comparable between machines like the wall clock."""
    return _EPOCH + time.perf_counter()


Span = tuple[str, float, float]


class Pending(NamedTuple):
    op: Op
    work: Any
    outputs: list[int]
    """The addresses of its results, by which a functional collective is waited for."""
    must_be_kept: bool
    """Whether the operation is abandoned if the program drops its handle."""
    group: Callable[[], object]
    """A weak reference to its group."""
    blocks_after: int | None = None
    """If the device's main stream waits for it: how many operations had been begun by then."""


class Comparer(Protocol):
    def agrees(self, op: Op) -> bool: ...


class CallLog:
    """Unless it is ``strict``, whatever PyTorch lets a program get away with still works."""

    def __init__(
        self, rank: int, world_size: int, matcher: Comparer | None = None, strict: bool = True
    ) -> None:
        self.rank, self.world_size, self.matcher, self.strict = rank, world_size, matcher, strict
        self.lock = threading.RLock()
        self.unlocked = threading.Condition(self.lock)
        self.counts: dict[Series, int] = {}
        self.broken: set[Series] = set()
        self.rejected: set[tuple[Series, int]] = set()
        self.latest: deque[Op] = deque(maxlen=remembered(world_size))
        self.last_on: dict[Series, Op] = {}
        self.pending: dict[int, Pending] = {}
        self.handed_out = 0
        self.waiting: dict[int, list[Op]] = {}
        """By thread. An empty list stands for any of the pending collectives."""
        self.communicators: set[int] = set()
        self.refused: Op | None = None
        self.dropped: Op | None = None
        self.unreliable = self.full = False
        self.verdict: Exception | None = None
        self.comparing = True
        self.world, self.in_job = 0, True
        """The default group's number, and whether its ranks are those of the job."""
        self.models: weakref.WeakSet[Any] = weakref.WeakSet()
        self.begun = self.changes = 0
        self.gate: Callable[[Op], bool] | None = None
        """An operation waits to be begun until this lets it."""
        self.recorded: deque[Op] | None = None
        self.spans: deque[Span] = deque()
        self.buckets: Counter[int] = Counter()
        """How often DDP has all-reduced the bucket at each address, since an optimizer stepped."""
        self.steps_by_syncs: Counter[int] = Counter()
        """How many optimizer steps came after so many rounds of DDP's all-reduces."""

    def begin(self, op: Op) -> None:
        """Number ``op``. If a peer's differs, hold it back until that has been judged."""
        thread = threading.get_ident()
        with self.lock:
            while self.gate and not self.gate(op):
                self.unlocked.wait(0.01)
            if self.pending:
                self.sweep(everything=False)
                self.check_handle()
            op.index, op.order, op.start = self.counts.get(op.series, 0), self.begun, now()
            self.begun += 1
            self.latest.append(op)
            self.communicators.add(thread)
            self.changes += 1
            if self.recorded is not None and op.series.kind != "new_group":
                self.recorded.append(op)
            if not op.index and len(self.counts) >= MOST_SERIES:
                self.full = True
            else:
                self.counts[op.series] = op.index + 1
                self.last_on[op.series] = op
                if self.matcher and self._comparable(op) and not self.matcher.agrees(op):
                    self.refuse(op)
            if self.refused is None and self.verdict is None:
                return
            self.waiting[thread] = [op]
            try:
                self.unlocked.wait_for(lambda: self.refused is None or self.verdict is not None)
            finally:
                self.waiting.pop(thread, None)
        if self.verdict is not None:
            raise self.verdict

    def refuse(self, op: Op) -> None:
        if self.comparing:
            self.refused = self.refused or op

    def release(self, verdict: Exception) -> None:
        """Raise ``verdict`` in every call that is held back, and in all later ones."""
        with self.lock:
            self.verdict = verdict
            self.unlocked.notify_all()

    def stop_comparing(self) -> None:
        """Let the backend have every call that is held back, and all later ones."""
        with self.lock:
            self.comparing, self.refused = False, None
            self.unlocked.notify_all()

    def note_step(self) -> None:
        if self.buckets:
            with self.lock:
                self.steps_by_syncs[max(self.buckets.values())] += 1
                self.buckets.clear()

    def reject(self, op: Op) -> None:
        """Note that the backend refused ``op``. It keeps its number, as on the other ranks."""
        with self.lock:
            if len(self.rejected) < MOST_SERIES:
                self.rejected.add((op.series, op.index))
            else:
                self.unreliable = True
            if self.recorded and op in self.recorded:
                self.recorded.remove(op)

    def track(self, entry: Pending) -> None:
        op, work = entry.op, entry.work
        with self.lock:
            if len(self.pending) >= MOST_PENDING:
                del self.pending[next(iter(self.pending))]
            self.pending[id(work)] = entry
            if entry.must_be_kept:
                self.handed_out = id(work)
        if self.recorded is not None and op.end is None and (self.strict or not op.on_device):
            # Gloo has no future for messages or reduce-scatter. Those end when they are waited for.
            with contextlib.suppress(RuntimeError):
                work.get_future().add_done_callback(lambda _: _end(op))

    def follow_on_device(self, op: Op) -> None:
        """The host is past ``op``, which an accelerator may not even have started."""
        _end(op)
        if mark := queued.mark():
            after = self.begun if mark.on_main_stream else None
            self.track(Pending(op, mark, [], False, lambda: True, after))

    def finish(self, entry: Pending, failed: bool = False) -> None:
        op = entry.op
        with self.lock:
            if self.pending.pop(id(entry.work), None) is None:
                return
            _end(op)
            self.changes += 1
            if op.peer == ANY_RANK and not failed:  # Only now is it known whose message this took.
                op.peer = op.group_ranks[sender_of(entry.work)]
                actual = op.series._replace(ranks=(op.peer, self.rank))
                self.counts[actual] = self.counts.get(actual, 0) + 1

    def sweep(self, everything: bool = True) -> None:
        """Let go of what ended without a wait that we saw, since it holds on to its tensors."""
        with self.lock:
            ended = []
            for entry in self.pending.values():
                if _is_complete(entry):
                    ended.append(entry)
                elif not everything:
                    break
            for entry in ended:
                self.finish(entry)

    def unfinished(self) -> list[Op]:
        """Return what is begun, and not known to be over."""
        with self.lock:
            return [entry.op for entry in self.pending.values() if not _is_complete(entry)]

    def check_handle(self) -> None:
        """See whether the program has kept the last handle that it got."""
        entry = self.pending.get(self.handed_out)
        if entry is None or entry.op.series in self.broken:  # Its wait has failed.
            return
        # With threads, a handle may still be on its way to the caller.
        alone = self.communicators == {threading.get_ident()}
        if entry.must_be_kept and alone and sys.getrefcount(entry.work) <= 2:
            self.dropped = self.dropped or entry.op
            if not self.strict:
                del self.pending[self.handed_out]

    def history(self) -> list[Op]:
        ops = [*self.latest, *self.last_on.values(), *(entry.op for entry in self.pending.values())]
        return sorted({id(op): op for op in ops}.values(), key=lambda op: op.order)

    def _comparable(self, op: Op) -> bool:
        """While a receive from any rank is open, nobody can tell which messages pair up."""
        if not self.comparing:
            return False
        return op.name != "recv" or not any(
            other.peer == ANY_RANK for other in (op, *(e.op for e in self.pending.values()))
        )


def remembered(world_size: int) -> int:
    """How many calls a rank keeps. One process must read all ranks' in seconds."""
    return max(40, min(_REMEMBERED, 100_000 // world_size))


def _is_complete(entry: Pending) -> bool:
    if entry.op.on_device:
        return queued.is_complete(entry.work)
    return entry.op.series.kind == "collective" and bool(entry.work.is_completed())


def _end(op: Op) -> None:
    op.end = op.end or now()
