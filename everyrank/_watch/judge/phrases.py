"""Speak of many ranks in few words."""

import itertools
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def name_ranks(ranks: Iterable[int]) -> str:
    """Write ``ranks 0, 1, 4 to 7``."""
    numbers = sorted(ranks)
    parts = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    return f"rank{'s' * (len(numbers) > 1)} {listed}"


def by_value(pairs: Iterable[tuple[int, T]]) -> dict[T, list[int]]:
    ranks: dict[T, list[int]] = {}
    for rank, value in pairs:
        ranks.setdefault(value, []).append(rank)
    return ranks
