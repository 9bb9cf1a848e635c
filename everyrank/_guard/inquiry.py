"""Question the ranks when one of them stalls, and say what is wrong.

Any rank can do this, and one at a time does: rank 0 if it answers, else a rank that is stalled.
"""

import contextlib
import socket
import sys
import time
import zlib
from collections.abc import Collection

from everyrank._base.channel import polling
from everyrank._guard import saved
from everyrank._guard.packing import Packed, pack, ranks_in, unpack
from everyrank._guard.responder import FINAL, Extras, Responder
from everyrank._guard.settings import Settings
from everyrank._hangs import Fault, Finding, find_fault
from everyrank._hangs.occasions import Occasion, describe
from everyrank._hangs.outlook import Reprieve, find_reprieve
from everyrank._hangs.wording import fill, positions
from everyrank._trace import hooks
from everyrank._trace.events import Event
from everyrank._trace.records import State
from everyrank._trace.sites import with_source

_SUSPECT_AFTER = _BETWEEN_ROUNDS = 2.0
_TAKE_OVER_AFTER = 3.0
# A rank that waits in C++ is known to only after a while.
_SETTLE_SECONDS = 1.2


class Inquiry:
    def __init__(self, responder: Responder, settings: Settings) -> None:
        self.responder, self.link, self.settings = responder, responder.link, settings
        log = responder.call_log
        self.rank, self.size, self.strict = log.rank, log.world_size, log.strict
        self.patience = 2.0 + self.size / 1000
        self.packed: dict[int, Packed] = {}
        self.states: dict[int, State] = {}
        self.asked = self.rang = self.last_round = -float("inf")
        self.alarms = 0
        self.has_found_fault = False
        self.lead, self.lead_seen = "", time.monotonic()
        self.number = 1
        """Which of the job's default groups this is."""

    def is_stalled(self) -> bool:
        if self.responder.call_log.refused or (self.strict and self.responder.call_log.dropped):
            return True
        state = self.responder.latest
        if state is None:
            return False
        return state.stalled_for > (_SUSPECT_AFTER if state.waits else self.settings.stall)

    def look_for_fault(self) -> Finding | None:
        """Hold a round if one is due, and report what it finds. Return a reason to end the job."""
        now, stalled = time.monotonic(), self.is_stalled()
        if stalled and self.rank and now - self.rang > 1:
            self.link.count("alarms")
            self.rang = now
        if now - self.last_round < _BETWEEN_ROUNDS:
            return None
        if self.rank == 0:
            before, self.alarms = self.alarms, self.link.read("alarms", int) or 0
            stalled |= self.alarms != before
        if not stalled:
            self.lead = ""
        if not (stalled and self._take_lead()):
            return None
        try:
            return self._round()
        finally:
            self.last_round = time.monotonic()

    def _round(self) -> Finding | None:
        self.ask(range(self.size))
        if fault := self._certain():
            if self.link.has(_key_of(fault)) and self._reprieve(fault):
                self.has_found_fault = True
                return None
            self.pause(_SETTLE_SECONDS if fault.kind != "cycle" else 0)
            self.ask(self.states, thorough=True)
            return self._rule_on(fault) if (fault := self._certain()) else None
        limit = self.link.read("stall", float) or self.settings.stall
        live = [state for state in self.states.values() if not state.returned]
        waits = [state.stalled_for for state in live if state.waits]
        longest = max(waits) if waits else min((state.stalled_for for state in live), default=0)
        if longest >= limit and not self.strict:
            self.link.post("stall", 2 * longest)  # A slow save may come back every hour.
            self.ask(self.states, thorough=True)
            self.report("stall")
        return None

    def _rule_on(self, fault: Fault) -> Finding | None:
        self.has_found_fault = True
        if self.strict:
            return self.report("fault", aloud=False)
        reprieve, is_new = self._reprieve(fault), self.link.count(_key_of(fault)) == 1
        aloud = is_new
        # A job that may well finish still gets its summary, or the report of a later failure.
        if reprieve is None or reprieve.kind == "at work" or fault.kind == "abandoned":
            aloud &= self.link.count("told") == 1 or not self.link.has("lost")
        finding = self.report("fault", aloud)
        if reprieve is None:
            if not (is_new or self.settings.keep_running):
                hooks.say("No rank is at work any more, so the calls that are stuck are ended.")
            return finding
        if aloud and not any(state.interrupted for state in self.states.values()):
            hooks.say(fill(reprieve.text))
        if fault.kind == "mismatch" and reprieve.kind != "at work":
            self.link.post("let go")
            self.link.count("question")
        return None

    def _reprieve(self, fault: Fault) -> Reprieve | None:
        found = find_reprieve(fault, self.states, self.size)
        # A guest's runs have nothing to lose, and with --keep-running a verdict ends nothing.
        harmless = self.settings.guest or self.settings.keep_running
        return None if found and harmless and found.kind in ("accelerator", "at work") else found

    def _certain(self) -> Fault | None:
        """Ranks that had each been blocked for longer than the question is old, were together."""
        age = time.monotonic() - self.asked
        fault = find_fault(self.states, self.strict)
        if fault and all(self.states[rank].blocked_for >= age for rank in fault.stuck):
            return fault
        return None

    def _take_lead(self) -> bool:
        found = self.link.store.compare_set("lead", "", "0 0").decode()
        if found != self.lead:
            self.lead, self.lead_seen = found, time.monotonic()
        holder, beat = map(int, found.split())
        stale = time.monotonic() - self.lead_seen > _TAKE_OVER_AFTER + self.size / 1000
        if self.rank not in (0, holder) and not stale:
            return False
        mine = f"{self.rank} {beat + 1}"
        return bool(self.link.store.compare_set("lead", found, mine).decode() == mine)

    def pause(self, seconds: float) -> None:
        """Wait, while this rank goes on answering and the others see that it is still at work."""
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            time.sleep(min(left, self.responder.tick))
            self.responder.serve()
            self._keep_lead()

    def _keep_lead(self) -> None:
        if self.lead:
            self._take_lead()

    def ask(self, ranks: Collection[int], thorough: bool = False) -> None:
        """Put the answers of these ranks in ``states``, leaving out those that give none."""
        missing, self.packed, self.asked = set(ranks), {}, time.monotonic()
        if thorough:
            self.link.post("thorough", (self.link.read("question", int) or 0) + 1)
        question = self.link.count("question")
        self.responder.serve()
        for _ in polling():
            late = time.monotonic() - self.asked > self.patience
            for rank in sorted(missing):
                if (self.link.read(f"{rank}.answers", int) or 0) >= question:
                    self.packed |= self.link.gather("state", [rank], Packed)
            if not (missing := missing - self.packed.keys()) or late:
                break
            self.pause(self.responder.tick / 2)
        self.states = {rank: unpack(packed) for rank, packed in sorted(self.packed.items())}

    def report(self, occasion: Occasion, aloud: bool = True) -> Finding:
        """Describe the last answers, and keep them if that was asked for."""
        extras = self.link.gather("extras", self.states, Extras)
        time_uses = {rank: each.time_use for rank, each in extras.items() if each.time_use}
        hosts = self._hosts()
        finding = describe(occasion, self.states, self.size, time_uses, hosts, self.strict)
        if aloud and occasion == "loss":
            aloud = self.link.count("told") == 1
        if aloud:
            _say_aloud(finding.text)
        if self.settings.out:
            records = saved.Records(occasion, self.size, self.packed, time_uses, hosts, self.strict)
            self._keep(records, extras)
        return finding

    def _hosts(self) -> dict[int, str]:
        """Where to find the ranks that a reader would look for: the silent ones come first."""
        ranks = sorted(range(self.size), key=self.states.__contains__)[:8]
        return self.link.gather("host", ranks, str)

    def _keep(self, records: saved.Records, extras: dict[int, Extras]) -> None:
        out = self.settings.out or ""
        events = [
            Event(rank, name, ranks_in(each.groups[group]), size, start, end, peer)
            for rank, each in extras.items()
            for name, group, size, start, end, peer in each.events
        ]
        try:
            saved.write(out, self.number, records, events)
            hooks.say(f"The records and the trace are in {out}, on {socket.gethostname()}.")
        except OSError as error:
            hooks.say(f"Can't write the records in {out}: {error.strerror}.")

    def post_mortem(self) -> None:
        """This rank has lost a connection. Find out whose, if no other rank has begun to."""
        if self.link.count("lost") == 1:
            self.ask(range(self.size), thorough=True)
            self.report("loss")

    def speak_alone(self, why: str) -> None:
        """Without the store, all that a stalled rank can tell is where it is."""
        state = unpack(pack(self.responder.monitor.look(FINAL, moved=False), with_source))
        _say_aloud(f"{why}\n{positions({self.rank: state}, [self.rank])}")


def _key_of(fault: Fault) -> str:
    """Whichever rank finds a fault again, it is told once."""
    return f"fault {zlib.crc32(repr(fault.series).encode())} {fault.position}"


def _say_aloud(text: str) -> None:
    with contextlib.suppress(Exception):
        sys.stdout.flush()  # What the program printed came first.
    hooks.say(text + "\n")
