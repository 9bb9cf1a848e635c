"""Pass on what the ranks print, in rank order, while they run.

A notebook shows only what goes through the caller's own ``sys.stdout``. The lowest rank that is
still running is relayed as it writes. The ranks above it wait for their turn, but no longer than
``HOLD_SECONDS``, so a short job reads rank by rank and a long one still shows progress. While a
progress bar is open, nobody waits.
"""

import codecs
import sys
import time
from collections.abc import Container
from pathlib import Path
from typing import TextIO

from everyrank._launch.output import displays, logs, messages
from everyrank._launch.output.bars import Bars

HOLD_SECONDS = 2.0
_CHUNK = 1 << 20
_KEPT_AFTER_FAILURE = 8 << 20


class _Tail:
    def __init__(self, path: Path, rank: int) -> None:
        self.path, self.rank = path, rank
        self.offset = 0
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def backlog(self) -> int:
        try:
            return self.path.stat().st_size - self.offset
        except FileNotFoundError:
            return 0

    def read(self) -> str:
        if self.backlog() <= 0:
            return ""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            data = file.read(_CHUNK)
        # Stop between lines, since another rank may come next.
        whole_lines = data[: data.rfind(b"\n") + 1]
        data = whole_lines or data[: max(0, data.rfind(messages.START.encode()))] or data
        self.offset += len(data)
        return self.decoder.decode(data)


class Relay:
    """Relays one of the two streams, ``"stdout"`` or ``"stderr"``, for all ranks."""

    def __init__(self, folder: Path, world_size: int, stream: str, bars: Bars) -> None:
        self.folder, self.stream, self.bars = folder, stream, bars
        self.tails = [_Tail(folder / f"{rank}.{stream[3:]}", rank) for rank in range(world_size)]
        self.held_since: float | None = None
        self.mid_line: _Tail | None = None

    def pump(self, finished: Container[int]) -> None:
        """Relay a bounded amount, so that a flood can't keep the caller from its other duties."""
        for rank, tail in enumerate(self.tails):
            self._write(tail, tail.read())
            if (rank not in finished or tail.backlog() > 0) and not self.bars.open:
                break
        held = [tail for tail in self.tails[rank + 1 :] if tail.backlog() > 0]
        if not held:
            self.held_since = None
        elif self.held_since is None:
            self.held_since = time.monotonic()
        elif time.monotonic() - self.held_since > HOLD_SECONDS:
            for tail in held:
                self._write(tail, tail.read())
            if all(tail.backlog() < _CHUNK for tail in held):
                self.held_since = None

    def drain(self, failed: bool) -> None:
        """Relay the rest. After a failure, a huge backlog must not hold up the error."""
        for rank, tail in enumerate(self.tails):
            if failed and (skipped := tail.backlog() - _KEPT_AFTER_FAILURE) > 0:
                tail.offset += skipped
                self._write(tail, f"\n[{skipped:,} bytes of rank {rank}'s output left out]\n")
            end = tail.offset + tail.backlog()  # A rank that lives on may go on writing.
            while tail.offset < end:
                self._write(tail, tail.read())

    def _write(self, tail: _Tail, text: str) -> None:
        first, *marked = text.split(messages.marker(self.folder))
        self._print(tail, first)
        for piece in marked:
            line, _, rest = piece.partition("\n")
            self._show(tail, line)
            self._print(tail, rest)

    def _show(self, tail: _Tail, line: str) -> None:
        try:
            kind, fields = messages.decode(self.folder, line)
        except ValueError:  # The rank was killed as it wrote, or the disk is full.
            return
        if kind == "bar":
            self.bars.show(tail.rank, **fields)
        elif kind == "log":
            self.bars.print(lambda: logs.handle(tail.rank, **fields))
        else:
            if self.mid_line:
                self._print(self.mid_line, "\n")
            displays.show(tail.rank, **fields)

    def _print(self, tail: _Tail, text: str) -> None:
        stream = getattr(sys, self.stream)
        if not text or stream is None:
            return
        if self.mid_line not in (None, tail):
            text = "\n" + text
        self.mid_line = None if text.endswith("\n") else tail
        self.bars.print(lambda: _write_any(stream, text))


def _write_any(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
    except UnicodeEncodeError as error:
        stream.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))
    stream.flush()
