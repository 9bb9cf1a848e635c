"""Faults that show between the port's own ranks. They need no reference, and no repeatable data."""

import math
from collections.abc import Iterator, Sequence

from everyrank._base.phrases import name_ranks
from everyrank._tools.compare import samples
from everyrank._tools.compare.judge import causes
from everyrank._tools.compare.records import DIFFERENT, Epoch, Rank, Run, Step, Verdict
from everyrank._tools.compare.tolerance import equal


def first_fault(ranks: list[Rank], start: int = 0) -> Verdict | None:
    """From this optimizer call on. The ranks must hold the same model."""

    def findings() -> Iterator[Verdict | None]:
        for index in range(start, min(len(_all(rank)) for rank in ranks)):
            yield skipped_step(ranks, index)
            yield uneven_gradients(ranks, index)
            yield schedules(ranks, index)
            yield drift(ranks, index)
            yield equal_batches(ranks, index)
            yield repeated_epoch(ranks, index)
        yield overlapping_splits(ranks)

    return next(filter(None, findings()), None)


def without_reference(port: Run) -> Verdict | None:
    """One DDP over all the ranks vouches that they should be replicas."""
    return first_fault(port.ranks) if port.ranks[0].facts.replicas == len(port.ranks) else None


def _all(rank: Rank) -> list[Step]:
    return rank.steps + rank.later


def _at(ranks: list[Rank], index: int) -> list[Step]:
    return [_all(rank)[index] for rank in ranks]


def skipped_step(ranks: list[Rank], index: int) -> Verdict | None:
    """A rank has more forward passes in this step than its peers, and fewer steps in all."""
    steps, most = _at(ranks, index), max(rank.facts.calls for rank in ranks)
    usual = min(len(step.inputs) for step in steps)
    behind = [
        number
        for number, rank in enumerate(ranks)
        if rank.facts.calls < most and 0 < 2 * usual <= len(steps[number].inputs)
    ]
    if not behind:
        return None
    return Verdict(
        DIFFERENT,
        f"{steps[0].when()}, only some ranks step the optimizer",
        f"The step is left out on {name_ranks(behind)}.",
        "A condition of each rank's own decides it, such as a check of its loss. All-reduce that.",
        "silent_bugs",
    )


def uneven_gradients(ranks: list[Rank], index: int) -> Verdict | None:
    steps = _at(ranks, index)
    for step in steps:
        for name in sorted(step.without_gradient):
            sharers = step.gradients[name].ranks
            if having := [rank for rank in sharers if name not in steps[rank].without_gradient]:
                lacking = [rank for rank in sharers if rank not in having]
                return Verdict(
                    DIFFERENT,
                    f"{step.when()}, different parameters have gradients on different ranks",
                    f"{name} has one on {name_ranks(having)}, and none on {name_ranks(lacking)}.",
                    "FSDP2 packs the gradients that a rank has into one buffer, so it averages "
                    "unrelated ones. Use every parameter of a unit on every rank: give an unused "
                    "part a dummy input, and add its output times zero.",
                    "fsdp",
                )
    return None


def schedules(ranks: list[Rank], index: int) -> Verdict | None:
    first, *others = _at(ranks, index)
    for rank, step in enumerate(others, 1):
        cause = "Only some ranks step the scheduler. Step it on all."
        evidence = ""
        for ours, theirs in zip(first.schedules, step.schedules, strict=False):
            if ours.name == theirs.name and ours.steps != theirs.steps:
                evidence = f"{ours.name} is at {ours.steps:g} on rank 0, and at {theirs.steps:g}"
            elif ours.name == theirs.name and ours.best != theirs.best:
                evidence = f"{ours.name}'s best is {ours.best} on rank 0, and {theirs.best}"
                cause = "Each rank gives it a metric of its own. Average that over the ranks first."
        rates = first.rates(), step.rates()
        for name in (name for name in rates[0] if name in rates[1] and not evidence):
            if not math.isclose(rates[0][name], rates[1][name], rel_tol=1e-6):
                evidence = f"For {name}, lr is {rates[0][name]:g} on rank 0, and {rates[1][name]:g}"
                cause = "Only some ranks set the rate, or something of their own drives it."
        if evidence:
            headline = f"{step.when()}, the ranks' schedules differ"
            return Verdict(DIFFERENT, headline, f"{evidence} on rank {rank}.", cause, "silent_bugs")
    return None


def drift(ranks: list[Rank], index: int) -> Verdict | None:
    """By the weights that a step begins with: until then, a script may still bring them in line."""
    first, *others = _at(ranks, index)
    for rank, step in enumerate(others, 1):
        for name, ours in reversed(first.before.items()):
            theirs = step.before.get(name)
            if name in ranks[0].facts.loose or not theirs or equal(ours, theirs):
                continue
            evidence = f"Rank {rank} has other values than rank 0."
            if not index:
                headline = f"Before step 1, the replicas of {name} differ"
                return Verdict(DIFFERENT, headline, evidence, causes.NO_BROADCAST, "ddp_basics")
            last, cause = _at(ranks, index - 1), causes.CHANGED_ON_SOME
            gradients = [last[each].gradients.get(name) for each in (0, rank)]
            if gradients[0] and gradients[1] and not equal(gradients[0], gradients[1]):
                cause = causes.not_averaged(ranks[0].facts, last)
            when = step.when() if step.after_cut else last[0].when()
            headline = f"{when}, the replicas of {name} drift apart"
            return Verdict(DIFFERENT, headline, evidence, cause, "silent_bugs")
    return None


def equal_batches(ranks: list[Rank], index: int) -> Verdict | None:
    """By a step's first micro-batch: after it, one rank may have drawn more than the others."""

    def first_inputs(steps: Sequence[Step]) -> list[int]:
        return [step.inputs[0].digest for step in steps if step.inputs]

    steps, together = _at(ranks, index), max(rank.facts.together for rank in ranks)
    found = first_inputs(steps)
    varies = len(set(first_inputs(_all(ranks[0])))) > 1
    if len(set(found)) != 1 or len(found) <= together or not varies:
        return None
    if steps[0].inputs[0].size == 1 and index:  # Among many steps, that can be chance.
        return None
    return Verdict(
        DIFFERENT,
        f"{steps[0].when()}, the ranks' batches are equal",
        "Every rank trains on the same data.",
        causes.same_data(ranks[0]),
        "data_and_evaluation",
    )


def repeated_epoch(ranks: list[Rank], index: int) -> Verdict | None:
    epochs, steps = ranks[0].facts.epochs, _all(ranks[0])
    for now in (epoch for epoch in epochs if epoch.step == index and epoch.shuffle):
        for earlier in (each for each in epochs if now.repeats(each) and each.step < index):
            if steps[index].after_cut and now.may_continue(earlier):
                continue
            if _begin_alike(steps, earlier, now):
                number = steps[earlier.step].number
                return Verdict(
                    DIFFERENT,
                    f"{steps[index].when()}, the samples repeat an earlier order",
                    f"A new epoch begins with the batch of step {number} again.",
                    "The DistributedSampler repeats one shuffle. Call its set_epoch in each epoch.",
                    "silent_bugs",
                )
    return None


def _begin_alike(steps: list[Step], earlier: Epoch, now: Epoch) -> bool:
    """Equal shuffles aren't enough: they may be an evaluation's, or of another part of the data."""
    first, again = steps[earlier.step], steps[now.step]
    if set(again.draws) - {"the model"}:  # Then no batch looks the same twice.
        return first.begins == earlier and again.begins == now
    order = [samples.identity(step) for step in (first, steps[earlier.step + 1], again)]
    return order[0] == order[2] and (order[1] != order[2] or again.after_cut)


def overlapping_splits(ranks: list[Rank]) -> Verdict | None:
    if not ranks[0].facts.epochs:  # Without a DistributedSampler, each may have data of its own.
        return None
    for number, rank in enumerate(ranks[1:], 1):
        for ours, theirs in zip(ranks[0].facts.splits, rank.facts.splits, strict=False):
            if ours.size == theirs.size and (leaked := set(ours.held_out) - set(theirs.held_out)):
                return Verdict(
                    DIFFERENT,
                    "Before step 1, the ranks split the data differently",
                    f"Each rank tests on what another trains on: {len(leaked)} of the "
                    f"{len(ours.held_out)} samples that rank 0 holds out are in rank {number}'s "
                    "training set.",
                    f"random_split draws another split on each ({ours.line}). Give it "
                    "generator=torch.Generator().manual_seed(0).",
                    "data_and_evaluation",
                )
    return None
