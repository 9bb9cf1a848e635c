"""A rank's state as it travels and is stored: each series, group and call is spelt out once.

Those parts are JSON texts of their own. Ranks that did the same thing have the same texts, so a
reader decodes each one once, however many ranks there are.
"""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from everyrank._base.channel import Channel
from everyrank._trace.records import Op, Series, Site, State, Terms, as_ranks

MOST_RANKS = 1 << 20

_Shares = list[tuple[tuple[int, int], int]]
# The texts of its call, its series and its group, then its index, its order and its shares.
_Row = tuple[int, int, int, int, int, _Shares]
_Call = tuple[str, Terms, Site | None, int, int | None, bool, bool]
_Runs = list[tuple[int, int, int]]


@dataclasses.dataclass
class Packed:
    rest: State
    """Without the fields below."""
    texts: list[str]
    begun: list[tuple[int, int]]
    waits: list[_Row]
    history: list[_Row] | None


def pack(state: State, quote: Callable[[Site | None], Site | None] = lambda site: site) -> Packed:
    """``quote`` adds source text, which only a state with a history carries."""
    numbers: dict[str, int] = {}
    quote = quote if state.history is not None else lambda site: site

    def number(text: str) -> int:
        return numbers.setdefault(text, len(numbers))

    def row(op: Op, whole: bool = True) -> _Row:
        call = op.name, op.terms, quote(op.site), op.bytes, op.peer, op.in_thread, op.on_device
        texts = _call_text(call), _series_text(op.series), ranks_text(op.group_ranks)
        first, second, third = map(number, texts)
        return first, second, third, op.index, op.order, op.shares if whole else []

    def quoted(op: Op | None) -> Op | None:
        return op and dataclasses.replace(op, site=quote(op.site), start=0.0, end=None)

    begun = [(number(_series_text(series)), count) for series, count in state.begun]
    waits, history = list(map(row, state.waits)), None
    if state.history is not None:  # An all-to-all's shares grow with its group.
        old = len(state.history) - 8
        history = [row(op, at >= old or len(op.shares) < 32) for at, op in enumerate(state.history)]
    rest = dataclasses.replace(state, begun=[], waits=[], history=None)
    rest.refused, rest.dropped = quoted(state.refused), quoted(state.dropped)
    return Packed(rest, list(numbers), begun, waits, history)


def unpack(packed: Packed) -> State:
    texts = packed.texts

    def op(row: _Row) -> Op:
        call, series, group, index, order, shares = row
        name, terms, site, size, peer, in_thread, on_device = _call_in(texts[call])
        where = _series_in(texts[series]), terms, ranks_in(texts[group]), site
        return Op(name, *where, size, peer, shares, index, order, in_thread, on_device)

    return dataclasses.replace(
        packed.rest,
        begun=[(_series_in(texts[series]), count) for series, count in packed.begun],
        waits=list(map(op, packed.waits)),
        history=None if packed.history is None else list(map(op, packed.history)),
    )


def gather_states(channel: Channel, ranks: Iterable[int]) -> dict[int, State]:
    return {rank: unpack(each) for rank, each in channel.gather("state", ranks, Packed).items()}


@functools.lru_cache(4096)
def ranks_text(ranks: tuple[int, ...]) -> str:
    """Write them as ranges, each with its start, stop and step."""
    step = ranks[1] - ranks[0] if len(ranks) > 1 and ranks[1] > ranks[0] else 1
    runs = []
    for _, pairs in itertools.groupby(enumerate(ranks), lambda pair: pair[1] - step * pair[0]):
        run = [rank for _, rank in pairs]
        runs.append((run[0], run[-1] + 1, step))
    return json.dumps(runs)


@functools.lru_cache(16384)
def ranks_in(text: str) -> tuple[int, ...]:
    runs = [range(*run) for run in msgspec.convert(json.loads(text), _Runs)]
    if sum(map(len, runs)) > MOST_RANKS:
        raise ValueError(f"a group has more than {MOST_RANKS} ranks")
    return as_ranks(itertools.chain(*runs))


@functools.lru_cache(4096)
def _call_text(call: Any) -> str:
    return json.dumps(call)


@functools.lru_cache(4096)
def _call_in(text: str) -> _Call:
    call: _Call = msgspec.convert(json.loads(text), _Call)
    return call


@functools.lru_cache(4096)
def _series_text(series: Series) -> str:
    return json.dumps([series._replace(ranks=()), ranks_text(series.ranks)])


@functools.lru_cache(16384)
def _series_in(text: str) -> Series:
    series, ranks = msgspec.convert(json.loads(text), tuple[Series, str])
    return series._replace(ranks=ranks_in(ranks))
