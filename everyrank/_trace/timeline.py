"""Record what ranks communicate, and when."""

import contextlib
import contextvars
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import replace

from everyrank._trace import hooks
from everyrank._trace.call_log import now
from everyrank._trace.events import Event, write_trace
from everyrank._trace.own_loop import OwnLoop
from everyrank._trace.recorder import Recording
from everyrank._trace.slowness import summarize
from everyrank._trace.time_use import TimeUse


class Timeline:
    """The events of one :func:`record` block."""

    __module__ = "everyrank"

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._origin: float | None = None
        self._time_uses: list[tuple[dict[int, TimeUse], int]] = []
        self._loop: OwnLoop | None = None

    def collectives(
        self, name: str | None = None, *, rank: int | None = None, during: str | None = None
    ) -> list[Event]:
        """Return the operations, sends and receives included, in the order in which they began.

        ``name`` and ``rank`` narrow the list. ``during`` keeps those that a rank began inside a
        span of that name, which is the way to leave out setup.
        """
        return [event for event in self._select(name, rank, during) if event.group]

    def spans(
        self, name: str | None = None, *, rank: int | None = None, during: str | None = None
    ) -> list[Event]:
        """Return the marked spans, selected as in :meth:`collectives`."""
        return [event for event in self._select(name, rank, during) if not event.group]

    def save_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a file that Perfetto and ``chrome://tracing`` open, with a process per rank."""
        write_trace(self._events, path)

    def summary(self) -> str:
        """Return each rank's share of time spent waiting for others, and a verdict on why.

        It comes from samples of each rank's stack, so it needs no spans. It leaves out start-up,
        and needs about ten steps and a second or two. Each launch gets a summary of its own.
        """
        if not self._time_uses:
            return (
                "Nothing has been recorded. The `with` block must have ended, and needs a launch "
                "or a process group."
            )
        parts = [summarize(time_uses, world_size) for time_uses, world_size in self._time_uses]
        if len(parts) > 1:
            parts = [f"Run {n} of {len(parts)}\n{part}" for n, part in enumerate(parts, 1)]
        return "\n\n".join(parts)

    def _select(self, name: str | None, rank: int | None, during: str | None) -> list[Event]:
        events = [e for e in self._events if name in (None, e.name) and rank in (None, e.rank)]
        if during is None:
            return events
        windows = self.spans(during)
        if not windows:
            known = ", ".join(sorted({repr(event.name) for event in self.spans()})) or "none"
            raise ValueError(f"No rank marked a span named {during!r}. The spans are: {known}.")
        reach: dict[int, float] = {}
        selected, opened = [], 0
        for event in events:  # Both lists are sorted by their start.
            while opened < len(windows) and (window := windows[opened]).start <= event.start:
                reach[window.rank] = max(window.end, reach.get(window.rank, -math.inf))
                opened += 1
            if event.start <= reach.get(event.rank, -math.inf):
                selected.append(event)
        return selected

    def _add(self, recordings: Mapping[int, Recording], world_size: int) -> None:
        self._time_uses.append(({r: own.time_use for r, own in recordings.items()}, world_size))
        if events := [event for own in recordings.values() for event in own.events]:
            origin = self._origin = self._origin or min(event.start for event in events)
            self._events += [replace(e, start=e.start - origin, end=e.end - origin) for e in events]
            self._events.sort(key=lambda event: event.start)


_open: contextvars.ContextVar[tuple[Timeline, ...]] = contextvars.ContextVar(
    "timelines", default=()
)


@contextlib.contextmanager
def record() -> Iterator[Timeline]:
    """Record a ``with`` block into the :class:`Timeline` that it gives.

    A block that calls :func:`launch` records its launches. One that fails adds nothing.

    Any other block records the calling process, as a rank of the process group that was made
    before the block or inside it. When the block ends, the timeline holds the events of every
    rank that ran the same ``with`` statement. No rank waits for one that didn't.
    """
    timeline, failed = Timeline(), True
    outer = [other._loop for other in _open.get() if other._loop]
    loop = timeline._loop = OwnLoop(timeline._add, outer)
    token = _open.set((*_open.get(), timeline))
    try:
        yield timeline
        failed = False
    finally:
        _open.reset(token)
        timeline._loop = None
        loop.close(alone=failed)


@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    """Mark a ``with`` block on this rank's timeline. Does nothing unless it is recorded."""
    if not isinstance(name, str):
        raise TypeError(f"A span's name must be a string, not {name!r}.")
    start = now()
    try:
        yield
    finally:
        if hooks.call_log is not None and hooks.call_log.recorded is not None:
            hooks.call_log.spans.append((name, start, now()))


def is_recording() -> bool:
    return bool(_open.get())


def record_launches_only() -> None:
    """Stop recording this process, whose groups and operations now only carry a launch."""
    for timeline in reversed(_open.get()):
        if timeline._loop is not None:
            timeline._loop.abandon()


def add_recordings(recordings: Mapping[int, Recording], world_size: int) -> None:
    """Give the open timelines one launch's recordings."""
    for timeline in _open.get():
        timeline._add(recordings, world_size)
