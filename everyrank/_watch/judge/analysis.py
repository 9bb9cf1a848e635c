"""Decide from the ranks' states whether the job can still end well."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from everyrank._watch.records import ANY_RANK, Op, Series, State

States = Mapping[int, State]

# A rank that has been blocked for less may be about to get what was sent to it.
_BLOCKED_SECONDS = 0.3


class Fault(NamedTuple):
    kind: Literal["mismatch", "abandoned", "cycle", "dropped"]
    """Calls that differ; a call that a returned rank never made; ranks waiting for each other; a
    message whose handle nobody kept."""
    series: Series
    position: int
    stuck: tuple[int, ...] = ()


def find_fault(states: States) -> Fault | None:
    if any(state.renumbered for state in states.values()):
        return None
    refused = [state.refused for state in states.values() if state.refused]
    if refused:
        first = min(refused, key=lambda op: (op.index, op.series))
        return Fault("mismatch", first.series, first.index)
    dropped = [state.dropped for _, state in sorted(states.items()) if state.dropped]
    careless = Fault("dropped", dropped[0].series, dropped[0].index) if dropped else None
    return _abandoned(states) or _cycle(states) or careless


def calls_at(states: States, series: Series, index: int) -> dict[int, Op]:
    """Return, by rank, the calls that make up one operation, as far as they are remembered."""
    return {
        rank: op
        for rank, state in sorted(states.items())
        for op in state.history or ()
        if (op.series, op.index) == (series, index)
    }


def absent(states: States, op: Op, rank: int) -> list[int]:
    """Return the ranks that ``rank``'s ``op`` needs, and that are not known to have arrived."""
    if op.peer == ANY_RANK:
        others = [peer for peer in op.group_ranks if peer != rank]
        incoming = [op.series._replace(ranks=(peer, rank)) for peer in others]
        sent = any(_count(states, c.ranks[0], c) > _count(states, rank, c) for c in incoming)
        return [] if sent else others
    if op.name == "send" and _takes_any(states.get(op.series.ranks[1]), op.series):
        return []
    needed = op.group_ranks if op.name == "new_group" else op.series.ranks
    return [
        peer
        for peer in needed
        if _count(states, peer, op.series) <= op.index
        or (op.series, op.index) in states[peer].rejected
    ]


def _count(states: States, rank: int, series: Series) -> int:
    return states[rank].counts.get(series, 0) if rank in states else 0


def _takes_any(receiver: State | None, series: Series) -> bool:
    """Whether the receiver has a receive from any rank open, which may be taking this message."""
    if receiver is None or receiver.returned:
        return False
    return series._replace(ranks=(ANY_RANK, series.ranks[1])) in receiver.open_to_any


def _abandoned(states: States) -> Fault | None:
    returned = {rank for rank, state in states.items() if state.returned}
    broken = set().union(*(state.broken for state in states.values()))
    # A call that failed on the spot leaves nobody waiting.
    broken |= {series for state in states.values() for series, _ in state.rejected}
    faults = {
        Fault("abandoned", series, made)
        for state in states.values()
        for series, count in state.counts.items()
        if series not in broken and ANY_RANK not in series.ranks
        for peer in returned.intersection(series.ranks)
        if (made := _count(states, peer, series)) < count
    }

    def began(fault: Fault) -> tuple[float, Fault]:
        calls = calls_at(states, fault.series, fault.position).values()
        return min((op.order for op in calls), default=math.inf), fault

    return min(faults, key=began, default=None)


def _cycle(states: States) -> Fault | None:
    returned = {rank for rank, state in states.items() if state.returned}
    stuck = {rank for rank, state in states.items() if state.blocked_for > _BLOCKED_SECONDS}

    def can_move(rank: int) -> bool:
        for op in states[rank].waits:
            still = [peer in stuck or peer in returned for peer in absent(states, op, rank)]
            if not (still and (all(still) if op.peer == ANY_RANK else any(still))):
                return True
        return False

    while free := {rank for rank in stuck if can_move(rank)}:
        stuck -= free
    if not stuck:
        return None
    op = states[min(stuck)].waits[0]
    return Fault("cycle", op.series, op.index, tuple(sorted(stuck)))
