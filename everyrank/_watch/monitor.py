"""A thread in each rank that reports whether the rank can still move.

The hard part is never to call a rank blocked that is only slow. It is blocked when every one of
its threads waits for an operation, waits for another of its threads, or is a library's idle helper.
"""

import contextlib
import dataclasses
import sys
import threading
import time
from types import FrameType

from everyrank._torch import source
from everyrank._watch.channel import Channel
from everyrank._watch.ledger import Ledger
from everyrank._watch.records import ANY_RANK, Op, State
from everyrank._watch.sites import find_site, other_threads, owner, stack_of, with_source

THREAD_NAME = "everyrank"
_REPORT_ANYWAY = 1.0
# A thread that may be waiting in C++ is taken to, once it has used no processor time for this long.
_IDLE_SECONDS = 0.7
# A daemon thread with only their code in it serves the others, and never calls the program's.
_HELPERS = {"torch", "tqdm", "multiprocessing", "logging"}
_JOINING = {"Thread.join", "_shutdown", "Future.result"}


class Monitor:
    def __init__(self, ledger: Ledger, channel: Channel) -> None:
        self.ledger, self.channel = ledger, channel
        self.tick = 0.1 * max(1, ledger.world_size / 16)
        self.last_busy: dict[int, tuple[float, float]] = {}
        self.returned = self.stopped = False
        self.posting = threading.Lock()
        threading.Thread(target=self._run, name=THREAD_NAME, daemon=True).start()

    def report_return(self) -> None:
        """Say that the program has ended. From now on, only questions are answered."""
        with self.posting:
            self.returned = True
            self.ledger.check_handle()
            self._post(self._state(None))

    def _run(self) -> None:
        changes, reported, blocked_since = -1, time.monotonic(), None
        while not self.stopped:
            time.sleep(self.tick)
            self.ledger.sweep()
            moved, changes = changes != self.ledger.changes, self.ledger.changes
            question = self.channel.read("question", int)
            due = question or blocked_since or time.monotonic() - reported > _REPORT_ANYWAY
            if (moved and not due) or (self.returned and not question):
                continue
            with self.posting:
                moment, state = time.monotonic(), self._state(question)
                blocked = not self.returned and self._add_position(state)
                if blocked and not moved and changes == self.ledger.changes:
                    blocked_since = blocked_since or moment
                    state.blocked_for = moment - blocked_since
                else:
                    blocked_since = None
                if due or state.waits:
                    with contextlib.suppress(OSError):  # The next report may get through.
                        self._post(state)
                    reported = moment

    def _state(self, question: int | None) -> State:
        book = self.ledger
        with book.lock:
            state = State(list(book.counts.items()), set(book.broken), set(book.rejected))
            state.refused, state.returned, state.answers = book.refused, self.returned, question
            state.dropped, state.renumbered = book.dropped, book.renumbered
            pending = [entry.op for entry in book.pending.values()]
            state.open_to_any = {op.series for op in pending if op.peer == ANY_RANK}
            state.history = book.history() if question else None
        return state

    def _add_position(self, state: State) -> bool:
        with other_threads() as frames:
            state.waits, blocked = self._look(frames)
            at = find_site(frames[threading.main_thread().ident or 0]) if state.answers else None
            stacks = map(stack_of, frames.values() if state.answers else ())
            files = {source.torch_path(f.f_code.co_filename) for stack in stacks for f in stack}
        state.at = with_source(at)
        if state.answers and blocked and files.isdisjoint(source.WAITS_IN_CPP):
            for model in list(self.ledger.models):
                state.without_gradient += source.without_gradient(model)
        return blocked

    def _post(self, state: State) -> None:
        def quoted(op: Op) -> Op:
            return dataclasses.replace(op, site=with_source(op.site))

        if state.history is not None:
            state.history = list(map(quoted, state.history))
            state.waits = list(map(quoted, state.waits))
            state.refused = state.refused and quoted(state.refused)
            state.dropped = state.dropped and quoted(state.dropped)
        self.channel.post(f"{self.ledger.rank}.state", state)

    def _look(self, frames: dict[int, FrameType]) -> tuple[list[Op], bool]:
        """Return the operations that threads wait for, and whether that is all that they do."""
        threads = {thread.ident: thread for thread in threading.enumerate()}
        with self.ledger.lock:
            # Gloo says nothing of the end of a message or a reduce-scatter until it is waited for.
            collectives = [
                entry.op
                for entry in self.ledger.pending.values()
                if entry.op.name not in ("send", "recv", "reduce_scatter")
            ]
            # A group that is being destroyed waits for its open operations, on no line of its own.
            closing = any(entry.group() is None for entry in self.ledger.pending.values())
        waits: list[Op] = []
        blocked = True
        for ident, frame in frames.items():
            known = self.ledger.waiting.get(ident)
            closes = closing and ident == threading.main_thread().ident
            if known:
                waits += known
            elif collectives and (known is not None or self._waits_in_cpp(ident, frame, closes)):
                waits += collectives
            elif not self._is_passive(threads.get(ident), frame):
                blocked = False
        return sorted(waits, key=lambda op: op.order), blocked and bool(waits)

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

    def _is_passive(self, thread: threading.Thread | None, top: FrameType) -> bool:
        """Whether this thread will do nothing unless another one wakes it."""
        if thread is None or isinstance(thread, threading.Timer):
            return False
        if thread.name == THREAD_NAME or (top.f_code.co_name == "_worker" and _is_stdlib(top)):
            return True  # Ours, or a ThreadPoolExecutor's with no work.
        for frame in stack_of(top):
            if not _is_stdlib(frame):
                break
            if frame.f_code.co_qualname in _JOINING and frame.f_locals.get("timeout") is None:
                return True
        whose = {owner(frame.f_code.co_filename) for frame in stack_of(top)}
        is_helper = thread.daemon and thread.ident not in self.ledger.communicators
        packages = set(map(_package, stack_of(top)))
        return is_helper and whose <= {"torch", "machinery"} and bool(packages & _HELPERS)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_stdlib(frame: FrameType) -> bool:
    return _package(frame) in sys.stdlib_module_names
