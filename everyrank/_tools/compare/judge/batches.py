"""Did a step's global batch hold the reference's samples, once each?"""

from everyrank._tools.compare import samples
from everyrank._tools.compare.judge import causes
from everyrank._tools.compare.pair import Pair
from everyrank._tools.compare.records import DIFFERENT, UNKNOWN, Step, Verdict


def overflows(pair: Pair, index: int) -> Verdict | None:
    if all(step.overflows == pair.one.steps[index].overflows for step in pair.at(index)):
        return None
    return Verdict(
        UNKNOWN,
        f"{pair.when(index)}, the runs have skipped different batches",
        "Their GradScalers met different overflows, which is no fault.",
        "Compare in float32 or bfloat16.",
        "mixed_precision",
    )


def copies(pair: Pair, index: int) -> Verdict | None:
    """This needs no gradient to differ: the mean of equal gradients is the reference's."""
    steps, together = pair.at(index), max(facts.together for facts in pair.facts)
    fed, kinds = [step for step in steps if step.inputs], len(samples.distinct(steps))
    if len(fed) <= kinds * together or not samples.missing(pair.one.steps[index], steps):
        return None
    verdict = Verdict(DIFFERENT, _headline(pair, index), lesson="data_and_evaluation")
    if kinds > 1:
        verdict.evidence = f"The {len(fed)} ranks have only {kinds} different shares of the batch."
        verdict.cause = "Deal the data by the global rank, or by the mesh's data dimension."
    else:
        verdict.evidence = f"Every rank trains on the same data: {samples.count(fed[:1])} samples."
        verdict.cause = causes.same_data(pair.ranks[0])
    return verdict


def differ(pair: Pair, index: int) -> Verdict | None:
    wanted, steps = pair.one.steps[index], pair.at(index)
    shares: list[Step] = samples.distinct(steps)
    if not (missing := min(samples.missing(wanted, each) for each in (steps, shares))):
        return None
    ours, theirs = samples.count([wanted]), samples.count(shares)
    verdict = Verdict(DIFFERENT, _headline(pair, index), lesson="data_and_evaluation")
    if ours != theirs:
        verdict.evidence = (
            f"The ranks have {theirs} samples between them, and the reference {ours}."
        )
        if theirs == ours * len(shares) and not index:
            verdict.lesson = "batch_size"
            verdict.cause = (
                "The global batch grew with the ranks, as a batch size per rank does. Divide it by "
                "their number. If you mean it to grow, give --reference the larger batch."
            )
        else:
            verdict.cause = (
                "A batch doesn't divide among the ranks. A DistributedSampler repeats samples to "
                "fill the last one, or with drop_last leaves some out, as a DataLoader's does."
            )
        return verdict
    verdict.evidence, verdict.twins = (
        f"Of {ours} rows that the model got, {missing} are not the reference's.",
        1,
    )
    orders = [
        [epoch.shuffle for epoch in facts.epochs if epoch.step <= index] for facts in pair.facts
    ]
    draws = [
        place for rank in [pair.one, *pair.ranks] for step in rank.steps for place in step.draws
    ]
    if all(orders) and len({order[-1] for order in orders}) > 1:
        verdict.cause = (
            "The ranks' DistributedSamplers have different seeds or epochs, so their shares "
            "overlap. Give all the same."
        )
    elif any(rank.loader_draws for rank in pair.ranks) or set(draws) - {"the model"}:
        verdict.status, verdict.lesson = UNKNOWN, "silent_bugs"
        verdict.cause = (
            "The model's inputs are drawn or changed at random, which need not be a fault. For the "
            "comparison, turn that off, or draw the global batch from one seed and slice it."
        )
    elif not pair.facts[0].first_seed:
        verdict.status = UNKNOWN
        verdict.cause = (
            "The script sets no seed, so each rank's random split or data is its own. Call "
            "torch.manual_seed(0) before making them."
        )
    else:
        verdict.cause = (
            "The data is dealt or shuffled differently, or follows from a seed that holds the "
            "rank. The ranks' shares of a step should together be the reference's batch."
        )
    return verdict


def _headline(pair: Pair, index: int) -> str:
    return f"{pair.when(index)}, the samples in the global batch differ"
