"""From equal gradients: did the optimizer, and then the script, do the same to every replica?"""

import math
from typing import Any

from everyrank._tools.compare.judge import causes
from everyrank._tools.compare.judge.words import measured, off_by, percent, worst
from everyrank._tools.compare.pair import Pair
from everyrank._tools.compare.records import DIFFERENT, UNKNOWN, Step, Verdict
from everyrank._tools.compare.tolerance import Kind, length, tensors, vector


def settings(pair: Pair, index: int) -> Verdict | None:
    wanted, steps = pair.one.steps[index], pair.at(index)
    headline = f"{pair.when(index)}, the optimizer's settings differ"
    if verdict := _left_out(pair, wanted, steps, headline):
        return verdict
    for rank, step in enumerate(steps):
        if step.dropout != wanted.dropout and step.inputs:
            rates = [", ".join(f"{r:g}" for r in sorted(s.dropout)) or "0" for s in (step, wanted)]
            evidence = f"It is {rates[0]} on rank {rank}, and {rates[1]} in the reference."
            cause = "Compare the rates, and call train() again after an evaluation, on every rank."
            return Verdict(
                DIFFERENT, f"{pair.when(index)}, the rate of dropout differs", evidence, cause
            )
        for name in (name for name in wanted.group_of if name in step.group_of):
            ours, theirs = (each.settings[each.group_of[name]] for each in (wanted, step))
            for key in (
                key for key in ours if key in theirs and not _equal(ours[key], theirs[key])
            ):
                evidence = (
                    f"For {name}, {key} is {_show(theirs[key])} on rank {rank}, and "
                    f"{_show(ours[key])} in the reference."
                )
                cause = _cause(pair, index, key, ours[key], theirs[key])
                return Verdict(DIFFERENT, headline, evidence, cause, "batch_size")
    return None


def _left_out(pair: Pair, wanted: Step, steps: list[Step], headline: str) -> Verdict | None:
    def moved(*some: Step) -> list[str]:
        return [n for step in some for n, g in step.gradients.items() if length(vector(g))]

    loose = [*pair.one.facts.loose, *pair.facts[0].loose]
    if set(loose) & set(moved(wanted, *steps)):
        return None  # An optimizer works on copies. The updates will show what it trains.
    held = {name for step in steps for name in step.group_of}
    if name := next((name for name in moved(wanted) if name not in held), None):
        cause = "It is frozen there, or in none of the optimizer's groups."
        if pair.facts[0].loose:
            cause = "The optimizer was made first, and sharding then replaced the parameters."
        evidence = f"The reference trains {name}, and the port doesn't."
        return Verdict(DIFFERENT, headline, evidence, cause, "fsdp" * bool(pair.facts[0].loose))
    if name := next((name for name in moved(*steps) if name not in wanted.group_of), None):
        evidence = f"The port trains {name}, and the reference doesn't."
        return Verdict(
            DIFFERENT, headline, evidence, "Freeze the same parameters, before wrapping."
        )
    return None


def _equal(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        return all(map(_equal, ours, theirs))
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-6)
    return bool(ours == theirs)


def _show(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _cause(pair: Pair, index: int, key: str, ours: Any, theirs: Any) -> str:
    if key != "lr":
        return "The optimizers, or their groups of parameters, are built differently."
    wanted, found = pair.one.steps[index].schedules, pair.at(index)[0].schedules
    if wanted and found and wanted[0].steps != found[0].steps:
        cause = (
            f"The port's scheduler is at {found[0].steps:g}, and the reference's at "
            f"{wanted[0].steps:g}."
        )
        if pair.facts[0].framework == "Accelerate":
            cause += (
                " One that went through prepare() advances once for each rank, so its length must "
                "be multiplied by their number, and may round differently."
            )
    elif ours and any(math.isclose(theirs / ours, pair.size**power) for power in (1, 0.5, -1)):
        cause = "The rate is scaled by the number of ranks, although the global batch is the same."
    elif index:
        cause = "The schedules have other lengths or shapes. Count their steps in global batches."
    else:
        cause = "The runs start from different rates."
    apart = f"The rates are {percent(abs(theirs / ours - 1))} apart. " if ours else ""
    return f"{apart}{cause} To accept the port's rates and compare the rest, add --accept-lr."


def differ(pair: Pair, index: int) -> Verdict | None:
    kinds: tuple[Kind, ...] = ("update", "buffer")
    wanted = pair.one.steps[index]
    for number, rank in enumerate(pair.ranks):
        step = rank.steps[index]
        for kind in kinds:
            ours, theirs = (s.buffers if kind == "buffer" else s.before for s in (wanted, step))
            found = tensors(rank, index, kind)
            # A cache that is as long as the batch's longest sample is nothing to compare.
            found = {
                n: v for n, v in found.items() if n in ours and ours[n].shape == theirs[n].shape
            }
            if gaps := pair.tolerance.gaps(index, kind, found):
                gap = worst(gaps)
                verdict = _explain(pair, index, number, kind, gap.name)
                verdict.evidence = verdict.evidence or off_by(gap)
                verdict.rounding, verdict.twins = measured(pair, gap, len(gaps)), 2
                if step.draws != wanted.draws and not number:
                    verdict.status = UNKNOWN
                    verdict.cause = "The runs drew different random numbers, which may be all."
                return verdict
    return None


def _explain(pair: Pair, index: int, rank: int, kind: Kind, name: str) -> Verdict:
    when, ours, theirs = pair.when(index), pair.one.steps[index], pair.at(index)[0]
    if rank and name in (theirs.buffers if kind == "buffer" else theirs.before):
        return Verdict(
            DIFFERENT,
            f"{when}, the replicas of {name} drift apart",
            f"Rank 0 has the reference's, and rank {rank} hasn't.",
            causes.CHANGED_ON_SOME,
            "silent_bugs",
        )
    if kind == "buffer":
        cause = "It holds statistics per rank. Reduce them over the ranks before storing them."
        return Verdict(DIFFERENT, f"{when}, the buffer {name} differs", "", cause, "silent_bugs")
    cause = (
        "Look at the optimizer's state, and at what the script does to the weights after a step."
    )
    if ours.optimizer != theirs.optimizer:
        cause = f"The port's optimizer is {theirs.optimizer}, and the reference's {ours.optimizer}."
    elif pair.facts[0].loose:
        cause = "The optimizer steps on copies or shards, whose gradients can't be compared. Look "
        cause += "at how those are reduced and clipped."
    return Verdict(DIFFERENT, f"{when}, the update of {name} differs", "", cause)
