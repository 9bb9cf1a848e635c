"""A reference and a port, with their tensors under the same names."""

import dataclasses
from typing import Any, TypeVar

from everyrank._tools.compare.records import Facts, Rank, Run, Sketch, Step
from everyrank._tools.compare.tolerance import Tolerance

T = TypeVar("T")


class Pair:
    def __init__(self, reference: Run, port: Run, twins: list[Run]) -> None:
        self.calls = min(map(len, [reference, port, *twins]))
        self.ranks = [_cut(rank, self.calls) for rank in _renamed(port.ranks, reference.ranks[0])]
        self.reference, self.port = reference, port
        self.one, self.size = _cut(reference.ranks[0], self.calls), len(self.ranks)
        self.facts: list[Facts] = [rank.facts for rank in self.ranks]
        self.eps = max(facts.eps for facts in [self.one.facts, *self.facts])
        self.twins = [_cut(twin.ranks[0], self.calls) for twin in twins]
        self.tolerance = Tolerance(self.one, self.twins, self.eps)

    def at(self, index: int) -> list[Step]:
        return [rank.steps[index] for rank in self.ranks]

    def when(self, index: int) -> str:
        return self.one.steps[index].when()


def _cut(rank: Rank, calls: int) -> Rank:
    later = rank.later if len(rank.steps) == calls else []
    return dataclasses.replace(rank, steps=rank.steps[:calls], later=later)


def _renamed(ranks: list[Rank], one: Rank) -> list[Rank]:
    """A framework may hold the model as an attribute, which puts a prefix on every name."""
    theirs, ours = ranks[0].steps[0].before, one.steps[0].before
    if ours.keys() & theirs.keys() or _shapes(ours) != _shapes(theirs):
        return ranks
    names = dict(zip(theirs, ours, strict=True))
    if _shapes(ranks[0].steps[0].buffers) == _shapes(one.steps[0].buffers):
        names |= dict(zip(ranks[0].steps[0].buffers, one.steps[0].buffers, strict=True))
    if len(ranks[0].facts.tied) == len(one.facts.tied):
        names |= dict(zip(ranks[0].facts.tied, one.facts.tied, strict=True))

    def rename(table: dict[str, T]) -> dict[str, T]:
        return {names.get(name, name): value for name, value in table.items()}

    def of_step(step: Step) -> Step:
        fields = ("group_of", "before", "gradients", "after", "buffers")
        tables: dict[str, Any] = {each: rename(getattr(step, each)) for each in fields}
        idle = {names.get(name, name) for name in step.without_gradient}
        return dataclasses.replace(step, without_gradient=idle, **tables)

    def of_facts(facts: Facts) -> Facts:
        tied = {alias: names[first] for alias, first in rename(facts.tied).items()}
        return dataclasses.replace(facts, tied=tied, first_buffers=rename(facts.first_buffers))

    return [
        Rank(of_facts(r.facts), [*map(of_step, r.steps)], r.loader_draws, [*map(of_step, r.later)])
        for r in ranks
    ]


def _shapes(table: dict[str, Sketch]) -> list[tuple[int, ...]]:
    return [sketch.shape for sketch in table.values()]
