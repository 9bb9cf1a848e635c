"""Record this very process, for as long as it is a rank of a group that the program made."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable

import torch.distributed as dist

from everyrank._torch.default_group import on_default_group
from everyrank._watch import hooks
from everyrank._watch.events import events_of
from everyrank._watch.exchange import Exchange, Recording
from everyrank._watch.ledger import Ledger
from everyrank._watch.sampler import Sampler
from everyrank._watch.sites import owner, stack_of

Deliver = Callable[[dict[int, Recording], int], None]
"""Takes the ranks' recordings, and the size of their job."""


class OwnLoop:
    """Each default group that exists while this is open gives one delivery."""

    def __init__(self, deliver: Deliver, outer: Iterable["OwnLoop"]) -> None:
        self.deliver, self.block = deliver, _block()
        self.block += "+" * sum(loop.block.rstrip("+") == self.block for loop in outer)
        self.recorder: _Recorder | None = None
        self.listening = contextlib.ExitStack()
        self.listening.enter_context(on_default_group(self._begin, self._end))
        if dist.group.WORLD is not None:
            self._begin(dist.group.WORLD)

    def close(self, alone: bool) -> None:
        """``alone`` is for a rank that has failed, and must not keep its error waiting."""
        with self.listening:
            self._end(alone)

    def abandon(self) -> None:
        self.deliver = lambda recordings, size: None
        self.close(alone=True)

    def _begin(self, group: dist.ProcessGroup) -> None:
        self.recorder = self.recorder or _Recorder(group, self.block)

    def _end(self, alone: bool = False) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder is not None:
            exchange = recorder.exchange
            try:
                own = recorder.stop()
                self.deliver({exchange.rank: own} if alone else exchange.swap(own), exchange.size)
            finally:
                exchange.withdraw()


def _block() -> str:
    """Name the ``with`` statement. A peer that has gone on to another must not be waited for."""
    for frame in stack_of(sys._getframe()):
        if owner(file := frame.f_code.co_filename) != "machinery":
            return ascii((os.path.basename(file), frame.f_lineno))
    return ""


class _Recorder:
    def __init__(self, group: dist.ProcessGroup, block: str) -> None:
        self.exchange = Exchange(group, block)
        self.borrowed = hooks.ledger is not None
        ledger = self.ledger = hooks.ledger or Ledger(group.rank(), group.size())
        with ledger.lock:
            # Whoever was recording already may keep only its latest operations.
            self.outer = ledger.recorded, ledger.spans
            ledger.recorded, ledger.spans = [], []
        if not self.borrowed:
            hooks.install(ledger)
        self.sampler = Sampler(ledger)

    def stop(self) -> Recording:
        ledger = self.ledger
        self.sampler.stop()
        if not self.borrowed:
            hooks.remove()
        with ledger.lock:
            ops, spans = ledger.recorded or [], ledger.spans
            ledger.recorded, ledger.spans = self.outer
            if ledger.recorded is not None:
                ledger.recorded.extend(ops)
                ledger.spans.extend(spans)
        return Recording(events_of(ledger.rank, ops, spans), self.sampler.pace())
