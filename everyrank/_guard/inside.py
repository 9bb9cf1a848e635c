"""Watch one rank of a job, from when it joins until it leaves."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable

import torch.distributed as dist

from everyrank._base.errors import follows_from_a_peer
from everyrank._guard.inquiry import Inquiry
from everyrank._guard.link import Link, NoAnswer
from everyrank._guard.responder import FINAL, Responder
from everyrank._guard.settings import Settings
from everyrank._guard.store_matching import MOST_RANKS, StoreMatcher
from everyrank._hangs import Finding
from everyrank._trace import hooks, queued, sites
from everyrank._trace.call_log import CallLog, now
from everyrank._trace.recorder import Recorder
from everyrank._trace.records import Site, State
from everyrank._trace.sites import THREAD_NAME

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
        call_log: CallLog,
        settings: Settings,
        on_verdict: Callable[["Watcher", Finding], None],
    ) -> None:
        self.call_log, self.settings, self.on_verdict = call_log, settings, on_verdict
        self.link = Link(connect)
        self.matcher = (
            StoreMatcher(self.link, call_log) if call_log.world_size <= MOST_RANKS else None
        )
        call_log.matcher = self.matcher
        # Even with nothing to keep it records, for only so does it learn when DDP's calls end.
        most = min(_TRACED_EACH, _TRACED_IN_ALL // call_log.world_size + 1) if settings.out else 0
        self.recorder = None if call_log.strict else Recorder(call_log, most)
        self.responder = Responder(self.link, call_log, self.recorder)
        self.inquiry = Inquiry(self.responder, settings)
        self.judged = self.spoke_alone = self.said_lost = False
        self.stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)
        self._thread.start()

    def _run(self) -> None:
        queued.follow_the_device()
        try:
            while not self.stopped.wait(self.responder.tick):
                with contextlib.suppress(NoAnswer):
                    self._turn()
                    if not self.responder.closed:
                        continue
                self._without_store()
        except Exception as error:
            hooks.give_up(self.call_log, error)

    def _turn(self) -> None:
        self.responder.serve()
        if self.judged:
            return
        if self.responder.verdict is None and not self.responder.closed:
            log = self.call_log
            if log.refused and not log.strict and now() - log.refused.start > _HOLD_SECONDS:
                log.stop_comparing()
            if self.matcher:
                self.matcher.meet()
            if verdict := self.inquiry.look_for_fault():
                self.announce(verdict)
        if self.responder.verdict is not None:
            self.judged = True
            self.on_verdict(self, self.responder.verdict)

    def announce(self, verdict: Finding) -> None:
        self.responder.verdict = verdict
        self.link.settle("verdict", verdict)
        self.link.count("question")

    def _without_store(self) -> None:
        state, log = self.responder.latest, self.call_log
        why = "Rank 0 has left, and the job's store with it."
        if not self.responder.closed:
            why = "The job's store doesn't answer. Rank 0 or its launcher holds it, and has died, "
            why += "frozen or been cut off."
        if log.refused and not self.judged:  # The call is held back, and nobody else will say so.
            self.inquiry.speak_alone(f"The ranks' calls don't match. {why}")
            if log.strict or self.settings.guest:
                self.judged = True
                self.on_verdict(self, Finding(f"The ranks' calls don't match. {why}"))
            else:
                log.stop_comparing()
        elif state and state.waits and state.stalled_for > self.settings.stall:
            if not self.spoke_alone:
                self.inquiry.speak_alone(why)
            self.spoke_alone = True
        elif self.link.lost and not self.said_lost and log.rank == min(1, log.world_size - 1):
            hooks.say(f"{why} Ranks can't be compared any more. The job goes on.")
            self.said_lost = True

    def report_return(self) -> None:
        """Say that this rank will make no more calls. It still takes part in a verdict."""
        with contextlib.suppress(NoAnswer):
            self.responder.leave(self._last_state("", None))

    def leave(self, ending: str, error: BaseException | None, holds_store: bool) -> None:
        """Say how this rank ended, and see to the job's summary."""
        self._stop_thread()
        try:
            with contextlib.suppress(NoAnswer):
                if not (self.responder.closed or self.judged):
                    self._part(self._last_state(ending, error), holds_store)
            if self.link.lost and follows_from_a_peer(error):
                self._without_store()
        finally:
            self.close()

    def close(self) -> None:
        self._stop_thread()
        self.link.close()
        if self.matcher:
            self.matcher.close()
        self.call_log.pending.clear()  # A handle keeps its group's connections open.

    def _stop_thread(self) -> None:
        self.stopped.set()
        self._thread.join(30)
        if self.recorder:
            self.recorder.stop()

    def _part(self, state: State, holds_store: bool) -> None:
        inquiry, link, size = self.inquiry, self.link, self.call_log.world_size
        self.responder.leave(state)
        failed = state.raised and not state.interrupted
        if state.ending == "connection":
            inquiry.post_mortem()
        elif failed and link.count("raised") == 1 and self.settings.out:
            inquiry.ask(range(size), thorough=True)
            inquiry.report("loss", aloud=False)
        if self.call_log.rank == 0 and (holds_store or not (failed or state.waits)):
            self._linger()
        last = link.count("left") == size
        went_well = not any(map(link.has, ("told", "raised", "lost")))
        if (last or holds_store) and went_well and self.call_log.begun and not self.settings.guest:
            inquiry.ask(range(size), thorough=True)
            inquiry.report("end")
        if holds_store and not last:
            link.post("closed")
            link.count("question")
            time.sleep(3 * self.responder.tick)  # They must stop asking, or PyTorch logs errors.

    def _linger(self) -> None:
        until = time.monotonic() + _LINGER_SECONDS
        self.inquiry.has_found_fault = False
        while (self.link.read("left", int) or 0) < self.call_log.world_size - 1:
            # On macOS and Windows, Gloo raises nothing in the ranks that wait for this one.
            if verdict := self.inquiry.look_for_fault():
                self.announce(verdict)
            if self.inquiry.has_found_fault or time.monotonic() > until:
                return
            time.sleep(0.02)

    def _last_state(self, ending: str, error: BaseException | None) -> State:
        log = self.call_log
        log.check_handle()
        state = self.responder.monitor.state(FINAL)
        state.returned, state.ending, at = True, ending, sites.find_site(sys._getframe())
        if follows_from_a_peer(error) and log.latest:
            state.ending, state.waits = "connection", [(log.unfinished() or log.latest)[-1]]
        elif error is not None and not isinstance(error, SystemExit):
            state.raised = traceback.format_exception_only(error)[0].splitlines()[0][:200]
            for frame, line in traceback.walk_tb(error.__traceback__):
                if sites.owner(frame.f_code.co_filename) == "reader":
                    at = Site(frame.f_code.co_filename, line)
        state.at = sites.with_source(at) if state.raised or state.ending == "group" else None
        return state
