"""Did the optimizer get the reference's gradient, and if not, what does it look like?"""

import math

import numpy as np

from everyrank._tools.compare import samples
from everyrank._tools.compare.judge import causes
from everyrank._tools.compare.judge.words import measured, off_by, worst
from everyrank._tools.compare.pair import Pair
from everyrank._tools.compare.records import DIFFERENT, UNKNOWN, Verdict
from everyrank._tools.compare.tolerance import Vector, length, tensors


def differ(pair: Pair, index: int) -> Verdict | None:
    by_rank = [_of_model(pair, tensors(rank, index, "gradient")) for rank in pair.ranks]
    for found in by_rank:
        if gaps := pair.tolerance.gaps(index, "gradient", found):
            gap = worst(gaps)
            verdict = Verdict(
                DIFFERENT, f"{pair.when(index)}, the gradient of {gap.name} differs", twins=2
            )
            verdict.evidence, verdict.rounding = off_by(gap), measured(pair, gap, len(gaps))
            _explain(pair, index, verdict, gap.name, by_rank, found)
            return verdict
    return _hidden_by_clipping(pair, index)


def _of_model(pair: Pair, found: dict[str, Vector]) -> dict[str, Vector]:
    """A tensor outside the model has no name, and in another shape may be another's shard."""
    ours, theirs = pair.one.steps[0].before, pair.at(0)[0].before
    unlike = {n for n in pair.facts[0].loose if n not in ours or ours[n].shape != theirs[n].shape}
    return {name: values for name, values in found.items() if name not in unlike}


def _explain(
    pair: Pair,
    index: int,
    verdict: Verdict,
    name: str,
    by_rank: list[dict[str, Vector]],
    found: dict[str, Vector],
) -> None:
    steps, wanted, facts = pair.at(index), pair.one.steps[index], pair.facts[0]
    replicas = [each[name] for each in by_rank if name in each]
    limit = pair.tolerance.limits(index, "gradient")[name]
    norms = [step.clips[0][1] for step in steps if step.clips]
    factor = _factor(pair, index, found)
    ours = [count for step in steps for count in step.means_over]
    uneven = next((counts for counts in (ours, wanted.means_over) if len(set(counts)) > 1), None)
    drawn = [place for s in steps if s.draws != wanted.draws for place in s.draws | wanted.draws]
    verdict.lesson = "silent_bugs"
    if any(limit < length(each - replicas[0]) < math.inf for each in replicas):
        verdict.evidence += " The ranks don't agree on it."
        verdict.cause = causes.not_averaged(facts, steps)
    elif norms and max(norms) > 1.001 * min(norms):
        verdict.evidence += " The ranks found different norms to clip by."
        verdict.cause = (
            "Each clips a shard of the gradient. Add up the squares over all ranks first."
            if facts.sharded
            else "Each clips its own gradient, or a part. Average first, then clip by the norm."
        )
    elif factor is not None:
        unclipped = [f for f in _before_clipping(pair, index) if abs(f - 1) >= abs(factor - 1)]
        _explain_factor(pair, verdict, [*unclipped, factor][0])
    elif drawn:
        verdict.status, verdict.twins = UNKNOWN, 1
        verdict.cause = (
            f"Random numbers are drawn in {drawn[0]}, and the runs drew different ones. That need "
            "not be a fault. Turn the noise off to compare, and check that each rank has its own."
        )
    elif index and _kept_old_gradient(pair, index, found):
        verdict.cause = "It still holds the last step's gradient. Call zero_grad()."
    elif facts.gather:
        verdict.cause = f"No gradient flows back through all_gather ({facts.gather})."
    elif uneven:
        verdict.lesson = "batch_size"
        verdict.cause = (
            f"The loss is a mean of means, over as few as {min(uneven)} targets and as many as "
            f"{max(uneven)}. {causes.mean_of_means(facts)}"
        )
    elif len({samples.count([step]) for step in samples.distinct(steps)}) > 1:
        verdict.lesson = "batch_size"
        verdict.cause = (
            "The ranks' shares are unequal, but weigh the same. Weight each by its size."
        )
    elif len(summed := {count for step in steps for count in step.sums_over}) > 1:
        verdict.lesson = "batch_size"
        verdict.cause = (
            f"The losses are over as few as {min(summed)} targets and as many as {max(summed)}. If "
            "each is divided by its own count, that is a mean of means. "
            + causes.mean_of_means(facts)
        )
    elif pair.one.facts.keeps_batch_norm:
        verdict.cause = "The reference has BatchNorm. Check what the port has in its place."
    elif facts.comm_hook:
        verdict.lesson = "less_communication"
        verdict.cause = f"DDP's hook {facts.comm_hook} changes the gradient. Compare without it."
    else:
        verdict.cause = (
            "The evidence shows no usual cause. Look for a mean or a statistic that is taken per "
            "rank, a collective inside the loss, or noise from a generator of the script's own."
        )


def _factor(pair: Pair, index: int, found: dict[str, Vector]) -> float | None:
    """The number that the reference's whole gradient was multiplied by, if that is all."""
    wanted = tensors(pair.one, index, "gradient")
    names = [name for name in wanted if name in found]
    ours, theirs = (np.concatenate([side[name] for name in names]) for side in (wanted, found))
    if not (length(ours) and math.isfinite(length(theirs))):
        return None
    factor = float(ours @ theirs / (ours @ ours))
    rest = length(theirs - factor * ours) / (length(theirs) or 1)
    share = pair.tolerance.share(index)
    return factor if rest <= share and abs(factor - 1) > 4 * rest else None


def _explain_factor(pair: Pair, verdict: Verdict, factor: float) -> None:
    verdict.evidence = f"The whole gradient is {factor:.3g} times the reference's."
    verdict.lesson, size = "batch_size", pair.size
    if abs(factor - 1) > 0.25:
        verdict.twins = 0
    if not factor:
        verdict.evidence = "The port's optimizer got no gradient."
        verdict.cause = "Call backward() first, and make the optimizer after wrapping the model."
    elif math.isclose(factor, size, rel_tol=0.02):
        verdict.cause = (
            f"It is {size} times too large: the ranks' gradients are summed, or the loss is "
            "multiplied by their number once too often. DDP and FSDP average them."
        )
    elif math.isclose(factor, 1 / size, rel_tol=0.02):
        verdict.cause = (
            f"It is {size} times too small. DDP and FSDP average the ranks' gradients, so a loss "
            "that is a sum, or is divided by a global count, must be multiplied by their number."
        )
    else:
        verdict.cause = "Compare the loss's divisor, the number of micro-batches, and the clipping."


def _kept_old_gradient(pair: Pair, index: int, found: dict[str, Vector]) -> bool:
    old = tensors(pair.one, index - 1, "gradient")
    fresh = {name: values - old[name] for name, values in found.items() if name in old}
    return bool(fresh) and not pair.tolerance.gaps(index, "gradient", fresh)


def _before_clipping(pair: Pair, index: int) -> list[float]:
    """Each rank's norm over the reference's, if they clip alike."""
    wanted = pair.one.steps[index].clips
    if len(wanted) != 1 or not wanted[0][1]:
        return []
    clips = [step.clips[0] for step in pair.at(index) if len(step.clips) == 1]
    return [norm / wanted[0][1] for limit, norm in clips if limit == wanted[0][0]]


def _hidden_by_clipping(pair: Pair, index: int) -> Verdict | None:
    """Clipping cancels a wrong factor, but only until the gradient has fallen below the limit."""
    for factor in _before_clipping(pair, index):
        if abs(factor - 1) > max(0.01, pair.tolerance.share(index)):
            verdict = Verdict(
                DIFFERENT, f"{pair.when(index)}, the gradient before clipping differs", twins=2
            )
            _explain_factor(pair, verdict, factor)
            verdict.evidence += " Clipping hides that for now."
            return verdict
    return None
