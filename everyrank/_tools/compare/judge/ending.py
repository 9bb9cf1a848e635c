"""Nothing differed. Was enough checked to call the runs the same?"""

from everyrank._tools.compare.judge import habits
from everyrank._tools.compare.judge.words import allowance, percent, some
from everyrank._tools.compare.pair import Pair
from everyrank._tools.compare.records import (
    CUT,
    DIFFERENT,
    ENOUGH,
    NEXT_EPOCH,
    SAME,
    UNKNOWN,
    Verdict,
)

# Past this share of a gradient, a tolerance would let any fault through.
_BLIND = 0.5
_LONGER = "Give it less data, or raise --steps past the first epoch."


def ending(pair: Pair) -> Verdict:
    agree = f"The runs agree for {some(pair.one.steps[-1].number, 'step')}"
    return _cut_short(pair, agree) or _epoch_unseen(pair, agree) or _same(pair)


def _cut_short(pair: Pair, agree: str) -> Verdict | None:
    runs = pair.port, pair.reference
    for run in runs:
        if run.stopped:
            return Verdict(UNKNOWN, f"{agree}, but then {run.name} was stopped: {run.stopped}")
        if run.failure and all(rank.facts.ending == CUT for rank in run.ranks):
            return Verdict(
                UNKNOWN,
                f"{agree}, but the end of an epoch could not be checked",
                f"Its epoch was cut short to get there, and then {run.name} {run.failure}.",
                f"That may be the cut's fault, and not the script's. {_LONGER}",
            )
        if run.failure:
            return Verdict(UNKNOWN, f"{agree}, but then {run.name} {run.failure}")
    counts = [len(rank.steps) for run in runs for rank in run.ranks]
    if len(set(counts)) == 1:
        return None
    which = counts.index(min(counts))
    who = f"rank {which} of the port" if which < pair.size else "the reference"
    return Verdict(
        DIFFERENT,
        f"{agree}, but then {who} ends",
        "The other run goes on.",
        "Look at how the number of steps, or of batches, follows from the number of ranks.",
        "data_and_evaluation",
    )


def _epoch_unseen(pair: Pair, agree: str) -> Verdict | None:
    """The script would have gone on, and has something that it does only once in an epoch."""
    facts = pair.facts[0]
    was_cut = facts.ending == NEXT_EPOCH
    if not was_cut and (facts.ending != ENOUGH or facts.passed_an_epoch):
        return None
    steps = pair.ranks[0].steps + pair.ranks[0].later
    scheduled = [step.schedules for step in steps if step.schedules]
    begun = [step.begins for step in steps if step.begins]
    if was_cut and begun and begun[-1].times_set > begun[0].times_set:
        return None  # The script itself has announced a new epoch.
    shuffled = [epoch for epoch in begun if epoch.shuffle]
    if was_cut:
        is_first = len(shuffled) > 1 and shuffled[-1].may_continue(shuffled[0])
        why = "it did not move on when its loader was cut short. It may count its own epochs"
    else:
        is_first, why = len(shuffled) == 1, "it has no plain DataLoader to cut short"
    if is_first:
        unchecked = "Whether its DistributedSampler shuffles anew"
    elif len(scheduled) > 2 and all(each == scheduled[0] for each in scheduled):
        unchecked = f"Whether every rank steps its {scheduled[0][0].name}"
    else:
        return None
    evidence = f"{unchecked} shows only later, and {why}."
    return Verdict(UNKNOWN, f"{agree}, but no epoch has ended by then", evidence, _LONGER)


def _same(pair: Pair) -> Verdict:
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
    if pair.facts[0].ending == NEXT_EPOCH:
        verdict.evidence += " With the first epoch cut short, the ranks begin the second in step."
    first, last = (percent(tolerance.share(index)) for index in (0, seen[-1]))
    later = f", and {last} at the last" * (first != last)
    verdict.rounding = (
        f"{allowance(pair)}, the tolerance for a gradient is {first} at the first step{later}."
    )
    if checked < pair.one.steps[-1].number:
        verdict.notes.append(
            f"After step {checked}, rounding has grown too large to see a fault by."
        )
    if not pair.one.facts.ending:
        verdict.notes.append("The script has no more steps.")
    if masks := habits.same_masks(pair, own=False):
        verdict.notes.append(f"{masks.evidence} {masks.cause}")
    return verdict
