"""Can the runs be compared, and do they begin from the same model?"""

import math
from collections.abc import Mapping

from everyrank._base.phrases import name_ranks
from everyrank._tools.compare.judge import causes
from everyrank._tools.compare.pair import Pair
from everyrank._tools.compare.records import DIFFERENT, UNKNOWN, Sketch, Verdict
from everyrank._tools.compare.tolerance import equal, length, vector


def untrained(pair: Pair) -> Verdict | None:
    one = pair.one
    for index, step in enumerate(one.steps):
        if not all(math.isfinite(length(vector(each))) for each in step.gradients.values()):
            cause = "Lower the learning rate until the reference trains."
            return Verdict(
                UNKNOWN, f"{pair.when(index)}, the reference's gradient is not finite", "", cause
            )
    if not any(length(vector(each)) for step in one.steps for each in step.gradients.values()):
        cause = "Check that it calls backward(), and makes its optimizer after wrapping the model."
        return Verdict(UNKNOWN, "The reference's optimizer never got a gradient", "", cause)
    return None


def other_model(pair: Pair) -> Verdict | None:
    one, firsts = pair.one, [step.before for step in pair.at(0)]
    for name, wanted in one.steps[0].before.items():
        shapes = {first[name].shape for first in firsts if name in first}
        if shapes != {wanted.shape} and name not in [*one.facts.loose, *pair.facts[0].tied]:
            found = f"has the shape {min(shapes - {wanted.shape})}" if shapes else "is missing"
            return Verdict(
                UNKNOWN,
                "The models don't match",
                f"{name} has the shape {wanted.shape} in the reference, and {found} in the port.",
                "They must be the same model. Shards must be DTensors, as FSDP2 and "
                "parallelize_module make them: pieces cut by hand can't be put together.",
            )
    return None


def unrepeatable(pair: Pair) -> Verdict | None:
    first = pair.one.steps[0]
    for twin in pair.twins:
        # The first input only: a later one may be a model's output, which the noise has changed.
        inputs = [[rows.whole for rows in step.inputs[:1]] for step in (first, twin.steps[0])]
        what = "samples" * (inputs[0] != inputs[1])
        what = "initial weights" if _differing(first.before, twin.steps[0].before) else what
        if what:
            return Verdict(
                UNKNOWN,
                "The script doesn't repeat itself",
                f"Two runs on one rank began with different {what}.",
                "Give every generator a fixed seed, and none from the clock.",
            )
    return None


def weights(pair: Pair) -> Verdict | None:
    one, port = pair.one, pair.facts[0]
    if len(pair.at(0)[0].before) + len(port.tied) >= len(one.steps[0].before):
        for name, other in sorted(one.facts.tied.items() ^ port.tied.items()):
            where = "the reference" if name in one.facts.tied else "the port"
            return Verdict(
                DIFFERENT,
                f"Before step 1, the tie between {name} and {other} differs",
                f"They are one tensor in {where} only.",
                "to_empty() unties weights, and so does sharding them in different units.",
                "fsdp",
            )
    tables = {
        "weights": (one.steps[0].before, [step.before for step in pair.at(0)]),
        "values": (one.facts.first_buffers, [facts.first_buffers for facts in pair.facts]),
    }
    for what, (wanted, by_rank) in tables.items():
        wanted = {name: each for name, each in wanted.items() if name not in one.facts.loose}
        names = [_differing(wanted, found) for found in by_rank]
        if off := {rank: name for rank, name in enumerate(names) if name}:
            name = next(iter(off.values()))
            verdict = Verdict(
                DIFFERENT, f"Before step 1, the initial {what} of {name} differ", twins=1
            )
            verdict.evidence = f"The reference differs from {name_ranks(off)}."
            _explain(pair, verdict, name, wanted, by_rank)
            return verdict
    return None


def _explain(
    pair: Pair,
    verdict: Verdict,
    name: str,
    wanted: dict[str, Sketch],
    by_rank: list[dict[str, Sketch]],
) -> None:
    ours, port = pair.one.facts, pair.facts[0]
    held = [found[name] for found in by_rank if name in found]
    others = [n for n, each in wanted.items() if n != name and any(equal(each, h) for h in held)]
    if not all(equal(held[0], each) for each in held):
        verdict.twins, verdict.lesson = 0, "ddp_basics"
        if others:
            verdict.cause = (
                f"A rank has the values of {others[0]} there. DDP matches tensors by their order, "
                "and a set of strings has another order in each process. Register them sorted."
            )
        else:
            verdict.cause = causes.NO_BROADCAST
    elif ours.device != port.device:
        verdict.status = UNKNOWN
        verdict.cause = (
            f"The runs are on different devices, {ours.device} and {port.device}, whose generators "
            "differ. Build the model on the CPU, or run both there."
        )
    elif not (ours.first_seed and port.first_seed):
        verdict.status = UNKNOWN
        verdict.cause = "They are random. Call torch.manual_seed(0) before building the model."
    elif seeds := {f.first_seed.value for f in pair.facts if f.first_seed} - {
        ours.first_seed.value
    }:
        verdict.cause = (
            f"The reference's seed is {ours.first_seed.value}, and a rank's is {min(seeds)} "
            f"({port.first_seed.line}). Build the model from one seed, and add the rank afterwards."
        )
        verdict.lesson = "silent_bugs"
    elif port.sharded:
        verdict.cause = (
            "Shards that are filled after sharding get other random numbers than a whole model. "
            "That is harmless, but hides all else: load the same weights in both runs."
        )
        verdict.status, verdict.lesson = UNKNOWN, "fsdp"
    else:
        verdict.cause = "The runs load different weights, or draw in another order after the seed."


def _differing(wanted: Mapping[str, Sketch], found: Mapping[str, Sketch]) -> str | None:
    shared = (name for name in wanted if name in found and found[name].shape == wanted[name].shape)
    return next((name for name in shared if not equal(wanted[name], found[name])), None)
