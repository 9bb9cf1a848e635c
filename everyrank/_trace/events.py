"""A rank's operations and spans as events, and the trace file that shows them."""

import heapq
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from everyrank._trace.call_log import now
from everyrank._trace.records import ANY_RANK, Op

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


def events_of(
    rank: int, ops: Iterable[Op], spans: Iterable[tuple[str, float, float]]
) -> list[Event]:
    """An operation that is still open ends now."""
    end = now()
    events = [Event(rank, name, (), 0, began, ended) for name, began, ended in spans]
    for op in ops:
        peer = None if op.peer == ANY_RANK else op.peer
        events.append(Event(rank, op.name, op.group_ranks, op.bytes, op.start, op.end or end, peer))
    return events


def lanes(events: Iterable[Event]) -> list[list[Event]]:
    """Deal events, sorted by their start, into as few rows as hold them without overlap."""
    rows: list[list[Event]] = []
    free: list[int] = []
    taken: list[tuple[float, int]] = []
    for event in events:
        while taken and taken[0][0] <= event.start:
            heapq.heappush(free, heapq.heappop(taken)[1])
        number = heapq.heappop(free) if free else len(rows)
        if number == len(rows):
            rows.append([])
        rows[number].append(event)
        heapq.heappush(taken, (event.end, number))
    return rows


def write_trace(events: list[Event], path: str | os.PathLike[str]) -> None:
    """Write Chrome's trace format, with a process per rank. Time starts at the first event."""
    by_rank: dict[int, list[Event]] = {}
    for event in sorted(events, key=lambda event: event.start):
        by_rank.setdefault(event.rank, []).append(event)
    origin = min((event.start for event in events), default=0.0)
    entries: list[dict[str, Any]] = []
    for rank, own in sorted(by_rank.items()):
        label = {"name": f"rank {rank}"}
        entries.append({"ph": "M", "name": "process_name", "pid": rank, "args": label})
        # The format lets the events of one track nest, but not overlap.
        tracks = [("spans", lane) for lane in lanes(e for e in own if not e.group)]
        tracks += [("communication", lane) for lane in lanes(e for e in own if e.group)]
        for number, (title, lane) in enumerate(tracks, 1):
            track = {"pid": rank, "tid": number}
            entries.append({"ph": "M", "name": "thread_name", "args": {"name": title}} | track)
            entries += [_slice(event, origin) | track for event in lane]
    trace = {"traceEvents": entries, "otherData": {"format_version": _TRACE_VERSION}}
    Path(path).write_text(json.dumps(trace), encoding="utf-8")


def _slice(event: Event, origin: float) -> dict[str, Any]:
    details = {"group": event.group, "bytes": event.bytes, "peer": event.peer}
    return {
        "ph": "X",
        "name": event.name,
        "ts": (event.start - origin) * 1e6,
        "dur": (event.end - event.start) * 1e6,
        "args": {k: v for k, v in details.items() if v is not None} if event.group else {},
    }
