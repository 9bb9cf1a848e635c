"""pdb in a rank, at the caller's prompt. See ``terminal`` for the caller's half."""

import io
import linecache
import os
import pdb
import sys
import traceback
from collections import Counter
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

import torch.distributed as dist

from everyrank._base.channel import FolderChannel, wait_until
from everyrank._launch.failures import is_ours
from everyrank._launch.terminal import Answer, Prompt

_NO_TERMINAL = (
    "The debugger needs a terminal or a notebook to read commands from, and there is none. Run "
    "this in one, without redirecting its input, or take the breakpoint out."
)


class Debugger:
    def __init__(self, rank: int, channel: Callable[[], FolderChannel]) -> None:
        self.rank, self.channel = rank, channel
        self.stops: Counter[tuple[str, int]] = Counter()
        self.meetings = 0

    def install(self) -> None:
        def set_trace(*, header: str | None = None) -> None:
            self._stop_in(sys._getframe(1), header)

        if sys.breakpointhook is sys.__breakpointhook__:  # Which heeds PYTHONBREAKPOINT.
            vars(pdb)["set_trace"] = set_trace
        vars(dist)["breakpoint"] = self.on_one_rank

    def _stop_in(
        self, frame: FrameType, header: str | None, resumed: Callable[[], None] | None = None
    ) -> None:
        debugger = _Pdb(self, resumed)
        if header is not None:
            debugger.message(header)
        debugger.set_trace(frame)

    def on_one_rank(self, rank: int = 0, skip: int = 0, timeout_s: object = None) -> None:
        """PyTorch's own reads the rank's standard input, and has the others wait in the backend."""
        frame = sys._getframe(1)
        if not 0 <= rank < dist.get_world_size():
            raise ValueError(f"There is no rank {rank} among {dist.get_world_size()} to stop in.")
        self.stops[line := (frame.f_code.co_filename, frame.f_lineno)] += 1
        if self.stops[line] <= skip:
            return
        dist.barrier()
        self.meetings += 1
        channel, key = self.channel(), f"resumed.{self.meetings}"
        if rank == dist.get_rank():
            self._stop_in(frame, None, lambda: channel.post(key))
        else:
            wait_until(lambda: channel.has(key))

    def post_mortem(self, error: BaseException) -> None:
        if error.__traceback__ is None:
            raise RuntimeError("There is nothing to debug: the error came before your code ran.")
        debugger = _Pdb(self)
        debugger.message("".join(traceback.format_exception_only(error)).rstrip())
        debugger.reset()
        debugger.interaction(None, error.__traceback__)


class _Pdb(pdb.Pdb):
    def __init__(self, owner: Debugger, resumed: Callable[[], None] | None = None) -> None:
        self.line = _Line(owner)
        streams: Any = self.line
        # Stepping past the end of the reader's code must not lead into ours.
        ours = ["everyrank._*", "contextlib"]
        super().__init__(stdin=streams, stdout=streams, skip=ours, nosigint=True, readrc=False)
        self.prompt, self.resumed, self.owner = "", resumed, owner
        self.outermost: FrameType | None = None

    def canonic(self, filename: str) -> str:
        """A name such as ``Cell In[3]`` is no path, and only it leads to the cell's lines."""
        if filename in linecache.cache and not os.path.exists(filename):
            return filename
        return super().canonic(filename)

    def get_stack(
        self, f: FrameType | None, t: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        """Begin at the reader's outermost frame."""
        stack, current = super().get_stack(f, t)
        ours = [index for index, (frame, _) in enumerate(stack[:current]) if is_ours(frame)]
        start = ours[-1] + 1 if ours else 0
        return stack[start:], current - start

    def set_trace(self, frame: FrameType | None = None) -> None:
        self.outermost = frame
        while self.outermost and (outer := self.outermost.f_back) and not is_ours(outer):
            self.outermost = outer
        super().set_trace(frame)

    def dispatch_return(self, frame: FrameType, arg: Any) -> Any:
        """After the reader's code, don't step into what sends its result, or trace later cells."""
        try:
            return super().dispatch_return(frame, arg)
        finally:
            if frame is self.outermost:
                sys.settrace(None)

    def interaction(self, frame: FrameType | None, traceback: TracebackType | None) -> None:
        """The turn passes whenever a rank moves on: its next line may need the others."""
        turn = self.owner.channel().folder / "turn"
        wait_until(lambda: _take(turn.mkdir))
        try:
            super().interaction(frame, traceback)
        finally:
            print(self.line.taken(), end="", flush=True)
            turn.rmdir()
            if self.resumed:
                self.resumed()


def _take(make: Callable[[], None]) -> bool:
    try:
        make()
    except FileExistsError:
        return False
    return True


class _Line(io.StringIO):
    """What pdb writes goes to the caller with the next prompt."""

    def __init__(self, owner: Debugger) -> None:
        super().__init__()
        self.owner = owner

    def taken(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        channel, rank = self.owner.channel(), self.owner.rank
        sys.stdout.flush()
        channel.post("prompt", Prompt(rank, self.taken()))
        wait_until(lambda: channel.has("answer"))
        answer = channel.read("answer", Answer)
        channel.take("answer")
        if answer is None or answer.line is None:
            raise RuntimeError(_NO_TERMINAL)
        return f"{answer.line}\n"
