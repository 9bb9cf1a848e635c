"""Record this very process, for as long as it is a rank of a group that the program made."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable

import torch.distributed as dist

from everyrank._torch.default_group import on_default_group
from everyrank._trace import hooks
from everyrank._trace.call_log import CallLog
from everyrank._trace.exchange import Exchange
from everyrank._trace.recorder import Recorder, Recording
from everyrank._trace.sites import owner, stack_of

Deliver = Callable[[dict[int, Recording], int], None]
"""Takes the ranks' recordings, and the size of their job."""


class OwnLoop:
    """Each default group that exists while this is open gives one delivery."""

    def __init__(self, deliver: Deliver, outer: Iterable["OwnLoop"]) -> None:
        self.deliver, self.block = deliver, _block()
        self.block += "+" * sum(loop.block.rstrip("+") == self.block for loop in outer)
        self.at_work: tuple[Recorder, Exchange] | None = None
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
        if self.at_work is None:
            exchange, self.borrowed = Exchange(group, self.block), hooks.call_log is not None
            log = hooks.call_log or CallLog(group.rank(), group.size())
            self.at_work = Recorder(log), exchange
            hooks.install(log)

    def _end(self, alone: bool = False) -> None:
        if self.at_work is None:
            return
        (recorder, exchange), self.at_work = self.at_work, None
        try:
            recorder.stop()
            if not self.borrowed:
                hooks.remove()
            own = recorder.recording()
            self.deliver({exchange.rank: own} if alone else exchange.swap(own), exchange.size)
        finally:
            exchange.withdraw()


def _block() -> str:
    """Name the ``with`` statement. A peer that has gone on to another must not be waited for."""
    for frame in stack_of(sys._getframe()):
        if owner(file := frame.f_code.co_filename) != "machinery":
            return ascii((os.path.basename(file), frame.f_lineno))
    return ""
