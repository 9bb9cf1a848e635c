"""Find the first thing in which two runs differ, in the order in which one causes the next."""

from collections.abc import Iterator

from everyrank._tools.compare.judge import batches, gradients, habits, ranks, start, updates
from everyrank._tools.compare.judge.ending import ending
from everyrank._tools.compare.judge.words import some
from everyrank._tools.compare.pair import Pair
from everyrank._tools.compare.records import DIFFERENT, SAME, UNKNOWN, Verdict


def judge(pair: Pair) -> Verdict:
    verdict = next(filter(None, _findings(pair)), None) or ending(pair)
    if verdict.status == UNKNOWN and not start.other_model(pair):
        verdict = ranks.first_fault(pair.ranks) or verdict
    if any(step.dropout for step in pair.one.steps):
        verdict.notes.append("Dropout was turned off for the comparison.")
    if pair.facts[0].batch_norm:
        verdict.notes.append(_about_batch_norm(pair))
    if pair.one.loader_draws and verdict.status == SAME:
        verdict.notes.append("The dataset's random numbers were made to follow from the sample.")
    return verdict


def _findings(pair: Pair) -> Iterator[Verdict | None]:
    yield start.untrained(pair)
    yield start.other_model(pair)
    yield start.unrepeatable(pair)
    yield start.weights(pair)
    yield ranks.overlapping_splits(pair.ranks)
    for index in range(pair.calls):
        for verdict in filter(None, _at_step(pair, index)):
            if verdict.status == DIFFERENT and (agreed := pair.one.steps[index].number - 1):
                verdict.notes.append(f"Until then the runs agree, for {some(agreed, 'step')}.")
            yield verdict
    yield habits.padded_evaluation(pair, pair.calls)
    yield ranks.first_fault(pair.ranks, pair.calls)
    yield habits.same_masks(pair)


def _at_step(pair: Pair, index: int) -> Iterator[Verdict | None]:
    yield habits.padded_evaluation(pair, index)
    yield batches.overflows(pair, index)
    yield ranks.skipped_step(pair.ranks, index)
    yield batches.copies(pair, index)
    yield ranks.repeated_epoch(pair.ranks, index)
    yield ranks.uneven_gradients(pair.ranks, index)
    yield ranks.schedules(pair.ranks, index)
    gradient, update = gradients.differ(pair, index), updates.differ(pair, index)
    # Samples are known by their looks alone. If nothing follows from them, they were the same.
    if gradient or (
        update and not pair.at(index)[0].gradients.keys() & pair.one.steps[index].gradients
    ):
        yield batches.differ(pair, index)
    yield updates.settings(pair, index)
    yield gradient
    yield update


def _about_batch_norm(pair: Pair) -> str:
    facts, step = pair.facts[0], pair.at(0)[0]
    share = some(step.inputs[0].size, "sample") if step.inputs else "samples"
    cure = "On GPUs, SyncBatchNorm" if facts.device == "cpu" else "SyncBatchNorm"
    return (
        "For the comparison, BatchNorm normalised each sample by itself. In a real run it takes "
        f"its statistics from a rank's own {share}, so the result changes with the number of "
        f"ranks. Most jobs accept that. {cure} shares them."
    )
