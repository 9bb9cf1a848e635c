"""Mistakes that a reference may share, or that change no gradient that is compared."""

import math
import re

from everyrank._tools.compare import samples
from everyrank._tools.compare.pair import Pair
from everyrank._tools.compare.records import DIFFERENT, Evaluation, Run, Verdict
from everyrank._tools.compare.tolerance import Tolerance, tensors

_NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?")


def same_masks(pair: Pair, own: bool = True) -> Verdict | None:
    """A seed that a library set for all ranks, as the Trainer does, is not the port's fault."""
    seed = pair.facts[0].seed
    for index in range(pair.calls):
        masks = [step.masks for step in samples.distinct(pair.at(index)) if step.masks is not None]
        if len(set(masks)) < len(masks) and seed and seed.own == own:
            return Verdict(
                DIFFERENT,
                f"{pair.when(index)}, the ranks would share dropout masks",
                "Ranks with different samples draw the same dropout masks, where one process gives "
                "each sample its own. The harm is mild on few ranks." + " All else agrees." * own,
                f"They have one seed ({seed.line}). Once the model is built, add the rank to it.",
                "silent_bugs",
            )
    return None


def padded_evaluation(pair: Pair, index: int) -> Verdict | None:
    references = [each for each in pair.one.facts.evaluations if each.step == index]
    for each in pair.facts[0].evaluations:
        if each.step != index or not (each.sampler and each.sampler.extra > 0 and references):
            continue
        # The script may leave the extras out of its score. Then it prints the same.
        ours = dict(line for other in references for line in _lines(pair.reference, other).items())
        theirs = _lines(pair.port, each)
        shared = [key for key in theirs if key in ours]
        off = [key for key in shared if not _close(ours[key], theirs[key], pair.tolerance.share(0))]
        if shared and not off:
            continue
        size, extra = each.sampler.size, each.sampler.extra
        evidence = f"The ranks score {size + extra} samples, where the set has {size}."
        if off:
            evidence += f" The port prints {theirs[off[0]]!r}, and the reference {ours[off[0]]!r}."
        number = pair.one.steps[index - 1].number if index else 0
        return Verdict(
            DIFFERENT,
            f"After step {number}, the evaluation counts samples twice",
            evidence,
            "A DistributedSampler repeats samples to make equal shares. Count each sample once.",
            "data_and_evaluation",
        )
    return None


def _lines(run: Run, evaluation: Evaluation) -> dict[str, str]:
    """The lines with fractions that followed an evaluation, by their text without the numbers."""
    text = run.output[evaluation.start : evaluation.end].decode(errors="replace")
    return {_NUMBER.sub("", line): line for line in text.splitlines() if re.search(r"\d\.\d", line)}


def _close(ours: str, theirs: str, share: float) -> bool:
    def alike(a: str, b: str) -> bool:
        last_digit = 10.0 ** -len(a.partition(".")[2])
        return math.isclose(float(a), float(b), rel_tol=share, abs_tol=1.01 * last_digit)

    pairs = zip(_NUMBER.findall(ours), _NUMBER.findall(theirs), strict=False)
    return all(alike(a, b) for a, b in pairs if "." in a)


def gathered_constants(pair: Pair, probe: Run) -> Verdict | None:
    """In ``probe``, what ``all_gather`` returned was spoiled. Did that reach the gradient?"""
    unshaken = Tolerance(pair.one, [], pair.eps)
    if not len(probe) or not unshaken.gaps(0, "gradient", tensors(probe.ranks[0], 0, "gradient")):
        return None
    return Verdict(
        DIFFERENT,
        "At step 1, a part of the gradient is missing",
        "The loss uses what all_gather returns, as constants. One rank makes the same mistake.",
        f"No gradient flows back through all_gather ({pair.one.facts.gather}). Write an "
        "autograd.Function, or detach its input if you mean that.",
        "silent_bugs",
    )
