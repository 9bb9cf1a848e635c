"""Decide from the ranks' states whether the job can still end well."""

import functools
import math
import sys
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Literal, NamedTuple

from everyrank._trace.records import ANY_RANK, Op, Series, State, as_ranks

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


def find_fault(states: States, strict: bool = True) -> Fault | None:
    """Unless ``strict``, only what keeps a rank from going on is a fault."""
    if any(state.unreliable for state in states.values()):
        return None
    refused = [state.refused for state in states.values() if state.refused]
    if refused:
        first = min(refused, key=lambda op: (op.index, op.series))
        return Fault("mismatch", first.series, first.index)
    dropped = [state.dropped for _, state in sorted(states.items()) if state.dropped]
    careless = Fault("dropped", dropped[0].series, dropped[0].index) if dropped else None
    if strict:
        return _differing(states) or _abandoned(states) or find_cycle(states) or careless
    return _differing(states) or _forsaken(states) or find_cycle(states)


def core(fault: Fault, states: States) -> tuple[int, ...]:
    """Return the ranks whose circle of waits came first. The others only ran into it later."""
    least = min(states[rank].waits[0].order for rank in fault.stuck)
    first = {rank for rank in fault.stuck if states[rank].waits[0].order == least}
    absent, is_outside = absentees(states), functools.cache(first.isdisjoint)
    if any(is_outside(absent(states[rank].waits[0], rank)) for rank in first):
        return fault.stuck
    return tuple(sorted(first))


def calls_at(states: States, series: Series, index: int) -> dict[int, Op]:
    """Return, by rank, the calls that make up one operation, as far as they are remembered."""
    return {
        rank: op
        for rank, state in sorted(states.items())
        for op in state.history or ()
        if op.index == index and op.series == series
    }


def absentees(states: States) -> Callable[[Op, int], tuple[int, ...]]:
    """Return ``absent``, made to do its work once for all the ranks of a collective."""
    known: dict[Hashable, tuple[int, ...]] = {}

    def find(op: Op, rank: int) -> tuple[int, ...]:
        if op.series not in states[rank].counts:
            return ()
        key = op.series, op.index, op.group_ranks, rank if op.peer is not None else None
        if key not in known:
            known[key] = as_ranks(_absent(states, op, rank))
        return known[key]

    return find


def _absent(states: States, op: Op, rank: int) -> list[int]:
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
        or (op.series, op.index) in states[peer].held
    ]


def _count(states: States, rank: int, series: Series) -> int:
    if rank not in states:
        return 0
    return states[rank].counts.get(series, sys.maxsize if states[rank].full else 0)


def _takes_any(receiver: State | None, series: Series) -> bool:
    """Whether the receiver has a receive from any rank open, which may be taking this message."""
    if receiver is None or receiver.returned:
        return False
    return series._replace(ranks=(ANY_RANK, series.ranks[1])) in receiver.open_to_any


def _differing(states: States) -> Fault | None:
    """Find a wait in calls that differ. A large job's, or a device's, reach the backend unseen."""
    waited: dict[tuple[Series, int], Op] = {}
    for state in states.values():
        waited |= {(op.series, op.index): op for op in state.waits}
    broken = set().union(*(state.broken for state in states.values()))
    for (series, index), op in sorted(waited.items(), key=lambda item: item[1].order):
        if series in broken or (series.kind == "message" and not op.on_device):
            continue
        needed = op.group_ranks if op.name == "new_group" else series.ranks
        known = {r: states[r] for r in needed if r in states and series in states[r].counts}
        terms = {call.terms for call in calls_at(known, series, index).values()}
        if len(terms if op.name == "new_group" else {each.essence() for each in terms}) > 1:
            return Fault("mismatch", series, index)
    return None


def _forsaken(states: States) -> Fault | None:
    """Find a wait for a rank that has left."""
    returned = {rank for rank, state in states.items() if state.returned}
    absent, has_left = absentees(states), functools.cache(returned.intersection)
    for rank, state in sorted(states.items()):
        for op in () if state.returned else state.waits:
            missing = absent(op, rank)
            if len(has_left(missing)) >= (len(missing) if op.peer == ANY_RANK else 1) > 0:
                return Fault("abandoned", op.series, op.index)
    return None


def _abandoned(states: States) -> Fault | None:
    returned = {rank for rank, state in states.items() if state.returned}
    broken = set().union(*(state.broken for state in states.values()))
    # A call that failed on the spot leaves nobody waiting.
    broken |= {series for state in states.values() for series, _ in state.rejected}
    most: dict[Series, int] = {}
    for state in states.values() if returned else ():
        most |= {series: n for series, n in state.counts.items() if n > most.get(series, 0)}
    faults = {
        Fault("abandoned", series, made)
        for series, count in most.items()
        if series not in broken and ANY_RANK not in series.ranks
        for peer in returned.intersection(series.ranks)
        if (made := _count(states, peer, series)) < count
    }

    def began(fault: Fault) -> tuple[float, Fault]:
        known = {rank: states[rank] for rank in fault.series.ranks if rank in states}
        calls = calls_at(known, fault.series, fault.position).values()
        return min((op.order for op in calls), default=math.inf), fault

    return min(faults, key=began, default=None)


def find_cycle(states: States) -> Fault | None:
    returned = {rank for rank, state in states.items() if state.returned}
    stuck = {rank for rank, state in states.items() if state.blocked_for > _BLOCKED_SECONDS}

    absent = absentees(states)

    @functools.cache
    def still(peers: Collection[int], queued: bool) -> int:
        """Count those that can't come. Behind a waiting device, the host is still free."""
        return sum(
            peer in returned or (peer in stuck and (queued or not states[peer].queued))
            for peer in peers
        )

    def can_move(rank: int) -> bool:
        for op in states[rank].waits:
            peers = absent(op, rank)
            needed = len(peers) if op.peer == ANY_RANK else 1
            if not peers or still(peers, states[rank].queued) < needed:
                return True
        return False

    while free := {rank for rank in stuck if can_move(rank)}:
        stuck -= free
        still.cache_clear()
    if not stuck:
        return None
    op = states[min(stuck)].waits[0]
    return Fault("cycle", op.series, op.index, tuple(sorted(stuck)))
