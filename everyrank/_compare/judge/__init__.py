"""Find the first thing in which two runs differ, in the order in which one causes the next."""

from collections.abc import Iterator

from everyrank._compare.judge import batches, gradients, habits, start, updates
from everyrank._compare.judge.words import allowance, percent, some
from everyrank._compare.pair import Pair
from everyrank._compare.records import DIFFERENT, ENOUGH, SAME, UNKNOWN, Verdict

# Past this share of a gradient, a tolerance would let any fault through.
_BLIND = 0.5


def judge(pair: Pair) -> Verdict:
    verdict = next(filter(None, _findings(pair)), None) or _ending(pair)
    if any(step.dropout for step in pair.one.steps):
        verdict.notes.append("Dropout was turned off for the comparison.")
    if pair.one.loader_draws and verdict.status == SAME:
        verdict.notes.append("The dataset's random numbers were made to follow from the sample.")
    return verdict


def _findings(pair: Pair) -> Iterator[Verdict | None]:
    yield start.unmatched(pair)
    yield start.unrepeatable(pair)
    yield start.weights(pair)
    for index in range(pair.calls):
        yield habits.padded_evaluation(pair, index)
        yield batches.overflows(pair, index)
        yield batches.copies(pair, index)
        yield habits.repeated_epoch(pair, index)
        gradient, update = gradients.differ(pair, index), updates.differ(pair, index)
        # Samples are known by their looks alone. If nothing follows from them, they were the same.
        if gradient or (
            update and not pair.at(index)[0].gradients.keys() & pair.one.steps[index].gradients
        ):
            yield batches.differ(pair, index)
        yield updates.settings(pair, index)
        yield gradient
        yield update
    yield habits.padded_evaluation(pair, pair.calls)
    yield habits.same_masks(pair)


def _ending(pair: Pair) -> Verdict:
    runs, steps = (pair.port, pair.reference), pair.one.steps[-1].number
    agree = f"The runs agree for {some(steps, 'step')}"
    for run in runs:
        if run.failure:
            return Verdict(UNKNOWN, f"{agree}, but then {run.name} {run.failure}")
    stopped = [run for run in runs if run.stopped]
    counts = [len(rank.steps) for run in runs for rank in run.ranks]
    if len(set(counts)) > 1 and not stopped:
        which = counts.index(min(counts))
        who = f"rank {which} of the port" if which < pair.size else "the reference"
        return Verdict(
            DIFFERENT,
            f"{agree}, but then {who} ends",
            "The other run goes on.",
            "Look at how the number of steps, or of batches, follows from the number of ranks.",
            "data_and_evaluation",
        )
    tolerance = pair.tolerance
    seen = [index for index in range(pair.calls) if tolerance.share(index) < _BLIND]
    if not seen:
        moved = percent(tolerance.share(0))
        cause = "Compare in float32, with a model whose gradients are well above their rounding."
        return Verdict(
            UNKNOWN, f"Rounding alone could move the first gradient by {moved}", "", cause
        )
    checked = pair.one.steps[seen[-1]].number
    verdict = Verdict(SAME, f"{pair.port.name} trains as {pair.reference.name} does")
    verdict.evidence = (
        f"For {some(checked, 'step')}, the runs agree in weights, optimizer settings, gradients, "
        "updates and buffers, on every rank."
    )
    first, last = (percent(tolerance.share(index)) for index in (0, seen[-1]))
    later = f", and {last} at the last" * (first != last)
    verdict.rounding = (
        f"{allowance(pair)}, the tolerance for a gradient is {first} at the first step{later}."
    )
    if checked < steps:
        verdict.notes.append(
            f"After step {checked}, rounding has grown too large to see a fault by."
        )
    if stopped:
        verdict.notes.append(f"{stopped[0].name} was stopped early: {stopped[0].stopped}.")
    elif pair.one.facts.ending != ENOUGH:
        verdict.notes.append("The script has no more steps.")
    if masks := habits.same_masks(pair, own=False):
        verdict.notes.append(f"{masks.evidence} {masks.cause}")
    return verdict
