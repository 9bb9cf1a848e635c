"""Tell from outside what the main thread is doing: on which line, and whether it runs at all."""

import inspect
import os
import time
from collections.abc import Container
from types import FrameType
from typing import NamedTuple

from everyrank._torch.source import WAITS_IN_CPP, torch_path
from everyrank._trace.sites import owner, stack_of

_FETCHING = {"__getitem__", "__getitems__", "__next__"}


class Position(NamedTuple):
    file: str
    function: str
    line: int
    within: str
    fetching: bool
    """Whether it is in a DataLoader, a Dataset or a loop's iterator."""
    may_wait: bool
    """Whether it is where PyTorch can wait with no hook seeing it."""


def position(top: FrameType | None, communicating: Container[tuple[str, int]]) -> Position:
    """``communicating`` has the reader's lines that have led to an operation."""
    own = library = None
    loader = iterator = fetching = False
    for frame in stack_of(top):
        code = frame.f_code
        whose = owner(file := code.co_filename)
        if whose == "torch":
            path = torch_path(file)
            loader |= path.startswith("utils/data/")
            if path == "nn/modules/module.py":  # What a model iterates over is not its input.
                iterator = fetching = False
        elif whose == "machinery":
            iterator &= not file.endswith("contextlib.py")
        else:
            here = file, code.co_qualname, frame.f_lineno or 0
            if whose == "reader":
                own = own or here
                # A generator that takes the training steps is not the input either.
                fetching |= iterator and (file, frame.f_lineno) not in communicating
                iterator = False
            elif own is None:
                library = library or here
            generator = code.co_flags & inspect.CO_GENERATOR and code.co_name != "<genexpr>"
            iterator |= bool(generator) or code.co_name in _FETCHING
    may_wait = top is not None and torch_path(top.f_code.co_filename) in WAITS_IN_CPP
    within = f"{os.path.basename(library[0])}, in {library[1]}" if own and library else ""
    return Position(*(own or library or ("", "", 0)), within, loader or fetching, may_wait)


class Scheduler:
    """What the operating system says of the main thread. Only Linux says it exactly."""

    def __init__(self) -> None:
        # The main thread's id is the process's. Its native_id can be stale after a fork.
        self.folder = f"/proc/self/task/{os.getpid()}/"
        self.has_state = os.path.exists(self.folder + "stat")
        self.has_delay = os.path.exists(self.folder + "schedstat")
        self.used, self.delayed, self.busy = 0.0, 0.0, True
        self.advance(1.0)

    def advance(self, seconds: float) -> float:
        """Return for how much of the last ``seconds`` it was kept waiting for a processor."""
        if not self.has_state:
            before, self.used = self.used, time.process_time() - time.thread_time()
            self.busy = self.used - before > seconds / 2
        if not self.has_delay:
            return 0.0
        before, self.delayed = self.delayed, int(self._read("schedstat").split()[1]) / 1e9
        return self.delayed - before

    def is_asleep(self) -> bool:
        if not self.has_state:
            return not self.busy
        return self._read("stat").rpartition(b") ")[2].startswith(b"S")

    def _read(self, name: str) -> bytes:
        descriptor = os.open(self.folder + name, os.O_RDONLY)
        try:
            return os.read(descriptor, 128)
        finally:
            os.close(descriptor)
