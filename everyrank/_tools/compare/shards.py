"""Add up the ranks' sketches of their shards, so that the runs need no collective of ours."""

import numpy as np

from everyrank._tools.compare.records import Rank, Sketch


def put_together(ranks: list[Rank]) -> None:
    _add_up([rank.facts.first_buffers for rank in ranks])
    for steps in zip(*(rank.steps + rank.later for rank in ranks), strict=False):
        for table in ("before", "gradients", "after", "buffers"):
            _add_up([getattr(step, table) for step in steps])


def _add_up(tables: list[dict[str, Sketch]]) -> None:
    parts = [table.copy() for table in tables]
    for table in tables:
        for name, sketch in table.items():
            if sketch.ranks:
                held = [parts[rank][name] for rank in sketch.ranks if name in parts[rank]]
                sums = np.sum([np.frombuffer(part.sums) for part in held], axis=0)
                table[name] = sketch._replace(sums=sums.tobytes())
