"""Speak of many ranks in few words."""

import itertools
import re
from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")

_MOST_PARTS = 12


def name_ranks(ranks: Iterable[int]) -> str:
    """Write ``ranks 0, 1, 4 to 7``."""
    numbers = sorted(ranks)
    parts = []
    for _, pairs in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    if len(parts) > _MOST_PARTS:
        steps = {later - rank for rank, later in itertools.pairwise(numbers)}
        if len(steps) == 1:
            return f"ranks {numbers[0]} to {numbers[-1]} in steps of {steps.pop()}"
        return f"{len(numbers)} ranks ({', '.join(parts[:4])}, ... {parts[-1]})"
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    return f"rank{'s' * (len(numbers) > 1)} {listed}"


def printable(text: str) -> str:
    """Text from a file must not steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def by_value(pairs: Iterable[tuple[int, T]]) -> dict[T, list[int]]:
    ranks: dict[T, list[int]] = {}
    for rank, value in pairs:
        ranks.setdefault(value, []).append(rank)
    return ranks
