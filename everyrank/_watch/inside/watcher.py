"""Watch one rank of a job, from when it joins until it leaves."""

import contextlib
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable

import torch.distributed as dist

from everyrank._errors import follows_from_a_peer
from everyrank._watch import hooks, queued, sites
from everyrank._watch.inside.compare import MOST_RANKS, StoreBoard
from everyrank._watch.inside.desk import FINAL, Desk
from everyrank._watch.inside.link import Link, NoAnswer
from everyrank._watch.inside.settings import Settings
from everyrank._watch.inside.umpire import Umpire
from everyrank._watch.judge import Finding
from everyrank._watch.ledger import Ledger, now
from everyrank._watch.monitor import THREAD_NAME
from everyrank._watch.records import Site, State
from everyrank._watch.sampler import Sampler

# How long rank 0 stays for the others, so that the summary and the files are on its machine.
_LINGER_SECONDS = 8.0
# A call that doesn't match is held back no longer than this, whatever the other ranks do.
_HOLD_SECONDS = 30.0
_TRACED_IN_ALL, _TRACED_EACH = 400_000, 20_000


class Watcher:
    """``on_verdict`` is called on every rank, in another thread, once the job is to be ended."""

    def __init__(
        self,
        connect: Callable[[], dist.Store],
        ledger: Ledger,
        settings: Settings,
        on_verdict: Callable[["Watcher", Finding], None],
    ) -> None:
        self.ledger, self.settings, self.on_verdict = ledger, settings, on_verdict
        self.link = Link(connect)
        self.board = StoreBoard(self.link, ledger) if ledger.world_size <= MOST_RANKS else None
        ledger.board = self.board
        traced = settings.out is not None
        if not ledger.strict:  # Only a ledger that records learns just when DDP's calls end.
            most = min(_TRACED_EACH, _TRACED_IN_ALL // ledger.world_size + 1) * traced
            ledger.recorded, ledger.spans = deque(maxlen=most), deque(maxlen=most)
        self.sampler = None if ledger.strict else Sampler(ledger)
        self.desk = Desk(self.link, ledger, self.sampler, traced)
        self.umpire = Umpire(self.desk, settings)
        self.judged = self.spoke_alone = self.said_lost = False
        self.stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        queued.follow_the_device()
        try:
            while not self.stopped.wait(self.desk.tick):
                with contextlib.suppress(NoAnswer):
                    self._turn()
                    if not self.desk.closed:
                        continue
                self._without_store()
        except Exception as error:
            hooks.give_up(self.ledger, error)

    def _turn(self) -> None:
        self.desk.serve()
        if self.judged:
            return
        if self.desk.verdict is None and not self.desk.closed:
            book = self.ledger
            if book.refused and not book.strict and now() - book.refused.start > _HOLD_SECONDS:
                book.stop_comparing()
            if self.board:
                self.board.meet()
            if verdict := self.umpire.look_for_fault():
                self.announce(verdict)
        if self.desk.verdict is not None:
            self.judged = True
            self.on_verdict(self, self.desk.verdict)

    def announce(self, verdict: Finding) -> None:
        self.desk.verdict = verdict
        self.link.settle("verdict", verdict)
        self.link.count("question")

    def _without_store(self) -> None:
        state, book = self.desk.latest, self.ledger
        why = "Rank 0 has left, and the job's store with it."
        if not self.desk.closed:
            why = "The job's store doesn't answer. Rank 0 or its launcher holds it, and has died, "
            why += "frozen or been cut off."
        if book.refused and not self.judged:  # The call is held back, and nobody else will say so.
            self.umpire.speak_alone(f"The ranks' calls don't match. {why}")
            if book.strict or self.settings.guest:
                self.judged = True
                self.on_verdict(self, Finding(f"The ranks' calls don't match. {why}"))
            else:
                book.stop_comparing()
        elif state and state.waits and state.stalled_for > self.settings.stall:
            if not self.spoke_alone:
                self.umpire.speak_alone(why)
            self.spoke_alone = True
        elif self.link.lost and not self.said_lost and book.rank == min(1, book.world_size - 1):
            hooks.say(f"{why} Ranks can't be compared any more. The job goes on.")
            self.said_lost = True

    def report_return(self) -> None:
        """Say that this rank will make no more calls. It still takes part in a verdict."""
        with contextlib.suppress(NoAnswer):
            self.desk.leave(self._last_state("", None))

    def leave(self, ending: str, error: BaseException | None, holds_store: bool) -> None:
        """Say how this rank ended, and see to the job's summary."""
        self._stop_thread()
        try:
            with contextlib.suppress(NoAnswer):
                if not (self.desk.closed or self.judged):
                    self._part(self._last_state(ending, error), holds_store)
            if self.link.lost and follows_from_a_peer(error):
                self._without_store()
        finally:
            self.close()

    def close(self) -> None:
        self._stop_thread()
        self.link.close()
        if self.board:
            self.board.close()
        self.ledger.pending.clear()  # A handle keeps its group's connections open.

    def _stop_thread(self) -> None:
        self.stopped.set()
        self._thread.join(30)
        if self.sampler:
            self.sampler.stop()

    def _part(self, state: State, holds_store: bool) -> None:
        umpire, link, size = self.umpire, self.link, self.ledger.world_size
        self.desk.leave(state)
        failed = state.raised and not state.interrupted
        if state.ending == "connection":
            umpire.post_mortem()
        elif failed and link.count("raised") == 1 and self.settings.out:
            umpire.ask(range(size), thorough=True)
            umpire.report("loss", aloud=False)
        if self.ledger.rank == 0 and (holds_store or not (failed or state.waits)):
            self._linger()
        last = link.count("left") == size
        went_well = not any(map(link.has, ("told", "raised", "lost")))
        if (last or holds_store) and went_well and self.ledger.begun and not self.settings.guest:
            umpire.ask(range(size), thorough=True)
            umpire.report("end")
        if holds_store and not last:
            link.post("closed")
            link.count("question")
            time.sleep(3 * self.desk.tick)  # They must stop asking, or PyTorch logs errors.

    def _linger(self) -> None:
        until = time.monotonic() + _LINGER_SECONDS
        self.umpire.has_found_fault = False
        while (self.link.read("left", int) or 0) < self.ledger.world_size - 1:
            # On macOS and Windows, Gloo raises nothing in the ranks that wait for this one.
            if verdict := self.umpire.look_for_fault():
                self.announce(verdict)
            if self.umpire.has_found_fault or time.monotonic() > until:
                return
            time.sleep(0.02)

    def _last_state(self, ending: str, error: BaseException | None) -> State:
        book = self.ledger
        book.check_handle()
        state = self.desk.monitor.state(FINAL)
        state.returned, state.ending, at = True, ending, sites.find_site(sys._getframe())
        if follows_from_a_peer(error) and book.latest:
            state.ending, state.waits = "connection", [(book.unfinished() or book.latest)[-1]]
        elif error is not None and not isinstance(error, SystemExit):
            state.raised = traceback.format_exception_only(error)[0].splitlines()[0][:200]
            for frame, line in traceback.walk_tb(error.__traceback__):
                if sites.owner(frame.f_code.co_filename) == "reader":
                    at = Site(frame.f_code.co_filename, line)
        state.at = sites.with_source(at) if state.raised or state.ending == "group" else None
        return state
