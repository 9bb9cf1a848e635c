"""Compare the samples of a global batch, whichever rank or micro-batch each was in."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from everyrank._tools.compare.records import Rows, Step


def count(steps: Iterable[Step]) -> int:
    return sum(rows.size for step in steps for rows in step.inputs)


def identity(step: Step) -> tuple[int, ...]:
    return tuple(rows.digest for rows in step.inputs)


def distinct(steps: Sequence[Step]) -> list[Step]:
    """Of ranks that ran the same samples, keep one."""
    return list({identity(step): step for step in steps if step.inputs}.values())


def missing(wanted: Step, steps: Sequence[Step]) -> int:
    """How many samples does the larger batch have that the other lacks?"""
    ours, theirs = wanted.inputs, [rows for step in steps for rows in step.inputs]
    if not (ours and theirs):
        return 0
    totals = [np.sum([rows.totals for rows in side], axis=0) for side in (ours, theirs)]
    if np.allclose(totals[0], totals[1], rtol=1e-9, atol=0):  # Rows need not be samples.
        return 0
    return min(_unmatched(*pair) for pair in _views(ours, theirs))


def _views(ours: list[Rows], theirs: list[Rows]) -> Iterator[list[bytes]]:
    sides, every = (ours, theirs), ours + theirs
    if len({rows.length for rows in every}) == 1:
        yield [b"".join(rows.whole for rows in side) for side in sides]
    else:
        mark = min(max(rows.starts) for rows in every)
        yield [b"".join(rows.starts[mark] for rows in side) for side in sides]
        yield [b"".join(rows.ends[mark] for rows in side) for side in sides]


def _unmatched(first: bytes, second: bytes) -> int:
    ours, theirs = (sorted(np.frombuffer(side).tolist()) for side in (first, second))
    close, matches = 1e-6 * float(np.abs(ours).mean()), 0
    most = max(len(ours), len(theirs))
    while ours and theirs:
        if abs(ours[-1] - theirs[-1]) <= close:
            ours.pop()
            theirs.pop()
            matches += 1
        else:
            (ours if ours[-1] > theirs[-1] else theirs).pop()
    return most - matches
