"""Record what the ranks of a launch communicate, and when."""

import contextlib
import contextvars
import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from everyrank._watch import hooks
from everyrank._watch.ledger import Ledger, now
from everyrank._watch.records import ANY_RANK

_TRACE_VERSION = 1


@dataclass(frozen=True)
class Event:
    """One rank's part in an operation, or a :func:`span` that it marked."""

    __module__ = "everyrank"

    rank: int
    name: str
    """``"all_reduce"``, ``"all_gather"``, ``"reduce_scatter"``, ``"all_to_all"``, ``"broadcast"``,
    ``"reduce"``, ``"gather"``, ``"scatter"``, ``"barrier"``, ``"send"`` or ``"recv"``, whichever
    form of it was called; or the name of a span."""
    group: tuple[int, ...]
    """The global ranks of the operation's group. Empty for a span."""
    bytes: int
    """The size of the whole tensor: the output of a gather or all-gather, the input of a scatter,
    reduce-scatter or all-to-all. What crosses the wire depends on the backend's algorithm."""
    start: float
    """Seconds from the timeline's first event until the rank made the call."""
    end: float
    """Seconds until it was complete on this rank, which includes waiting for the others."""
    peer: int | None = None
    """The other rank of a send or a receive."""


class Timeline:
    """The events of the launches inside one :func:`record` block."""

    __module__ = "everyrank"

    def __init__(self) -> None:
        self._events: list[Event] = []
        self._origin: float | None = None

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
        entries: list[dict[str, Any]] = []
        for rank in sorted({event.rank for event in self._events}):
            label = {"name": f"rank {rank}"}
            entries.append({"ph": "M", "name": "process_name", "pid": rank, "args": label})
            # The format lets the events of one track nest, but not overlap.
            tracks = [("spans", lane) for lane in lanes(self.spans(rank=rank))]
            tracks += [("communication", lane) for lane in lanes(self.collectives(rank=rank))]
            for number, (title, events) in enumerate(tracks, 1):
                track = {"pid": rank, "tid": number}
                entries.append({"ph": "M", "name": "thread_name", "args": {"name": title}} | track)
                entries += [_slice(event) | track for event in events]
        trace = {"traceEvents": entries, "otherData": {"format_version": _TRACE_VERSION}}
        Path(path).write_text(json.dumps(trace), encoding="utf-8")

    def _select(self, name: str | None, rank: int | None, during: str | None) -> list[Event]:
        events = [e for e in self._events if name in (None, e.name) and rank in (None, e.rank)]
        if during is None:
            return events
        windows = self.spans(during)
        if not windows:
            known = ", ".join(sorted({repr(event.name) for event in self.spans()})) or "none"
            raise ValueError(f"No rank marked a span named {during!r}. The spans are: {known}.")
        return [
            event
            for event in events
            if any(w.rank == event.rank and w.start <= event.start <= w.end for w in windows)
        ]

    def _add(self, events: list[Event]) -> None:
        if events:
            origin = self._origin = self._origin or min(event.start for event in events)
            self._events += [replace(e, start=e.start - origin, end=e.end - origin) for e in events]
            self._events.sort(key=lambda event: event.start)


_open: contextvars.ContextVar[tuple[Timeline, ...]] = contextvars.ContextVar(
    "timelines", default=()
)


@contextlib.contextmanager
def record() -> Iterator[Timeline]:
    """Record each :func:`launch` inside a ``with`` block, into the :class:`Timeline` that it gives.

    A launch that fails adds nothing.
    """
    timeline = Timeline()
    token = _open.set((*_open.get(), timeline))
    try:
        yield timeline
    finally:
        _open.reset(token)


@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    """Mark a ``with`` block on this rank's timeline. Does nothing unless a launch is recorded."""
    if not isinstance(name, str):
        raise TypeError(f"A span's name must be a string, not {name!r}.")
    start = now()
    try:
        yield
    finally:
        if hooks.ledger is not None and hooks.ledger.recorded is not None:
            hooks.ledger.spans.append((name, start, now()))


def is_recording() -> bool:
    return bool(_open.get())


def add_events(events: list[Event]) -> None:
    for timeline in _open.get():
        timeline._add(events)


def take_events(ledger: Ledger) -> list[Event]:
    """End a rank's recording, and return it, in the clock that all ranks share."""
    rank, end = ledger.rank, now()
    events = [Event(rank, name, (), 0, began, ended) for name, began, ended in ledger.spans]
    for op in ledger.recorded or ():
        peer = None if op.peer == ANY_RANK else op.peer
        events.append(Event(rank, op.name, op.group_ranks, op.bytes, op.start, op.end or end, peer))
    ledger.recorded, ledger.spans = None, []
    return events


def lanes(events: Iterable[Event]) -> list[list[Event]]:
    """Deal events, sorted by their start, into as few rows as hold them without overlap."""
    rows: list[list[Event]] = []
    for event in events:
        row = next((row for row in rows if row[-1].end <= event.start), None)
        if row is None:
            rows.append(row := [])
        row.append(event)
    return rows


def _slice(event: Event) -> dict[str, Any]:
    details = {"group": event.group, "bytes": event.bytes, "peer": event.peer}
    return {
        "ph": "X",
        "name": event.name,
        "ts": event.start * 1e6,
        "dur": (event.end - event.start) * 1e6,
        "args": {k: v for k, v in details.items() if v is not None} if event.group else {},
    }
