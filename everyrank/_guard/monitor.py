"""A thread in each rank that reports whether the rank can still move.

The hard part is never to call a rank blocked that is only slow. It is blocked when every one of
its threads waits for an operation, waits for another of its threads, or is a library's idle helper.
"""

import contextlib
import sys
import threading
import time
from types import FrameType

from everyrank._base.channel import Channel
from everyrank._guard.packing import pack
from everyrank._guard.threads import is_at_work, is_passive
from everyrank._torch import source
from everyrank._trace import hooks, queued
from everyrank._trace.call_log import CallLog
from everyrank._trace.records import ANY_RANK, Op, State
from everyrank._trace.sites import THREAD_NAME, find_site, other_threads, stack_of, with_source

_REPORT_ANYWAY = 1.0
# A thread that may be waiting in C++ is taken to, once it has used no processor time for this long.
_IDLE_SECONDS = 0.7
# A host that waits for its device spins, so all that shows is that it stays at one instruction.
_STILL_SECONDS = 2.0


class Monitor:
    """Reports what it sees, for a guard that is always there. It answers questions too."""

    def __init__(self, call_log: CallLog, channel: Channel, tick: float | None = None) -> None:
        self.call_log, self.channel = call_log, channel
        self.tick = tick or 0.1 * max(1, call_log.world_size / 16)
        self.last_busy: dict[int, tuple[float, float]] = {}
        self.returned, self.stopped = False, threading.Event()
        self.thorough = True
        """Whether an answer may look into DDP, which a running job should be spared."""
        self.posting = threading.RLock()
        self.changes, self.instruction = -1, (0, 0)
        self.reported = self.moved_at = self.still_since = time.monotonic()
        self.blocked_since: float | None = None
        if tick is None:  # Otherwise the owner's thread calls `look`.
            self.thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
            self.thread.start()

    def stop(self, wait: bool = False) -> None:
        self.stopped.set()
        if wait:
            self.thread.join()

    def report_return(self) -> None:
        """Say that the program has ended. From now on, only questions are answered."""
        with self.posting:
            self.returned = True
            self.call_log.check_handle()
            self.post(self.state(None))

    def has_moved(self) -> bool:
        self.call_log.sweep()
        moved, self.changes = self.changes != self.call_log.changes, self.call_log.changes
        if moved:
            self.moved_at = self.still_since = time.monotonic()
            self.blocked_since = None
        return moved

    def look(self, question: int | None, moved: bool) -> State:
        moment, state = time.monotonic(), self.state(question)
        blocked = not self.returned and self._add_position(state)
        state.stalled_for = max(0.0, moment - (self.moved_at if state.waits else self.still_since))
        if blocked and not moved and self.changes == self.call_log.changes:
            self.blocked_since = self.blocked_since or moment
            state.blocked_for = moment - self.blocked_since
        else:
            self.blocked_since = None
        return state

    def _run(self) -> None:
        queued.follow_the_device()
        while not self.stopped.wait(self.tick):
            was_blocked, moved = self.blocked_since, self.has_moved()
            question = self.channel.read("question", int)
            due = question or was_blocked or time.monotonic() - self.reported > _REPORT_ANYWAY
            if (moved and not due) or (self.returned and not question):
                continue
            with self.posting:
                state = self.look(question, moved)
                if due or state.waits:
                    with contextlib.suppress(OSError):  # The next report may get through.
                        self.post(state)
                    self.reported = time.monotonic()

    def state(self, question: int | None) -> State:
        log = self.call_log
        with log.lock:
            state = State(list(log.counts.items()), set(log.broken), set(log.rejected))
            state.refused, state.returned, state.answers = log.refused, self.returned, question
            state.dropped, state.unreliable, state.full = log.dropped, log.unreliable, log.full
            pending = [entry.op for entry in log.pending.values()]
            state.open_to_any = {op.series for op in pending if op.peer == ANY_RANK}
            state.history = log.history() if question else None
        return state

    def _add_position(self, state: State) -> bool:
        with other_threads() as frames:
            blocked = self._add_waits(state, frames)
            main = threading.main_thread().ident or 0
            if main in frames and self._is_still(frames[main]) and not blocked:
                blocked = self._add_devices_wait(state)
            at = find_site(frames.get(main)) if state.answers else None
            stacks = map(stack_of, frames.values() if state.answers else ())
            files = {source.torch_path(f.f_code.co_filename) for stack in stacks for f in stack}
        state.at = with_source(at)
        if self._add_timeout(state):
            blocked = False
        asked = state.answers and self.thorough
        if asked and blocked and not state.queued and files.isdisjoint(source.WAITS_IN_CPP):
            for model in list(self.call_log.models):
                state.without_gradient += source.without_gradient(model)
        return blocked

    def _add_timeout(self, state: State) -> bool:
        """Return whether a launch's rank is only polling, with a wait that will soon expire."""
        limits = [(op, seconds) for op in state.waits if (seconds := hooks.own_timeout(op))]
        state.timeout = min((seconds for _, seconds in limits), default=None)
        polled = {
            op.series
            for op, seconds in limits
            if self.call_log.strict and seconds < hooks.POLLING.total_seconds()
            # In another launcher's job, the default group has the launch's timeout.
            if op.timeout or op.series.group != "0"
        }
        state.broken |= polled
        return bool(polled)

    def post(self, state: State) -> None:
        self.channel.post(f"{self.call_log.rank}.state", pack(state, with_source))

    def _is_still(self, frame: FrameType) -> bool:
        if (instruction := (id(frame.f_code), frame.f_lasti)) != self.instruction:
            self.instruction, self.still_since = instruction, time.monotonic()
        return time.monotonic() - self.still_since > _STILL_SECONDS

    def _add_devices_wait(self, state: State) -> bool:
        """The main stream stands at the first unfinished operation that it was told to wait for."""
        with self.call_log.lock:
            entries = [entry for entry in self.call_log.pending.values() if entry.op.on_device]
        head = next((entry for entry in entries if entry.blocks_after is not None), None)
        if head is None or head.blocks_after is None:
            # On another stream, it is worth showing, but proves nothing.
            state.waits = state.waits or [entry.op for entry in entries[:1]]
            return False
        state.waits, state.queued = [head.op], True
        # Only a call that was waited for at once is known to have been made on that stream.
        later = (e.op for e in entries if head.blocks_after < e.op.order + 1 == e.blocks_after)
        state.held = {(op.series, op.index) for op in later}
        return True

    def _add_waits(self, state: State, frames: dict[int, FrameType]) -> bool:
        """Add the operations that threads wait for. Return whether that is all that they do."""
        threads = {thread.ident: thread for thread in threading.enumerate()}
        with self.call_log.lock:
            # Gloo says nothing of the end of a message or a reduce-scatter until it is waited for.
            collectives = [
                entry.op
                for entry in self.call_log.pending.values()
                if entry.op.name not in ("send", "recv", "reduce_scatter")
                and not entry.op.on_device
            ]
            # A group that is being destroyed waits for its open operations, on no line of its own.
            closing = any(entry.group() is None for entry in self.call_log.pending.values())
        waits: list[Op] = []
        blocked = True
        for ident, frame in frames.items():
            known = self.call_log.waiting.get(ident)
            closes = closing and ident == threading.main_thread().ident
            if known:
                waits += known
            elif collectives and (known is not None or self._waits_in_cpp(ident, frame, closes)):
                waits += collectives
            elif (thread := threads.get(ident)) is None:
                blocked, state.at_work = False, True
            elif not self._is_passive(thread, frame):
                blocked = False
                state.at_work |= is_at_work(thread, frame)
        state.waits = sorted(waits, key=lambda op: op.order)
        return blocked and bool(waits)

    def _waits_in_cpp(self, ident: int, frame: FrameType, closing: bool) -> bool:
        if not (closing or source.torch_path(frame.f_code.co_filename) in source.WAITS_IN_CPP):
            self.last_busy.pop(ident, None)
            return False
        moment = time.monotonic()
        if sys.platform == "linux" and ident == threading.main_thread().ident:
            used, allowed = time.clock_gettime(time.pthread_getcpuclockid(ident)), 0.0
        else:  # Only the process's time can be had, to which the backend's idle threads add a bit.
            used, allowed = time.process_time() - time.thread_time(), 0.03
        before, since = self.last_busy.get(ident, (-1.0, moment))
        if used - before > allowed * max(1.0, moment - since):
            self.last_busy[ident] = (used, moment)
            return False
        return moment - since > _IDLE_SECONDS

    def _is_passive(self, thread: threading.Thread, top: FrameType) -> bool:
        has_communicated = thread.daemon and thread.ident in self.call_log.communicators
        return thread.name == THREAD_NAME or (not has_communicated and is_passive(thread, top))
