"""Make the runs that a verdict takes: the port, the reference, and twins where there is doubt."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from everyrank._compare.judge import habits, judge
from everyrank._compare.pair import Pair
from everyrank._compare.records import SAME, UNKNOWN, Orders, Run, Verdict
from everyrank._compare.runs import Script, record
from everyrank._compare.tolerance import shake_for


def compare(
    port: Script,
    reference: Script,
    size: int,
    steps: int,
    start: Callable[..., Any] = subprocess.Popen,
) -> Verdict:
    with tempfile.TemporaryDirectory(prefix="compare-") as scratch:
        variables: dict[str, str] = {}

        def run(script: Script, ranks: int, why: str = "", steps: int = steps, **how: Any) -> Run:
            name = f"{script.name} on {ranks} ranks" if ranks > 1 else f"{script.name} on one rank"
            print(f"everyrank: running {name}{why}", file=sys.stderr, flush=True)
            orders = Orders(
                os.path.join(scratch, "run"), steps, ranks, os.getpid(), ranks == 1, **how
            )
            return record(script._replace(name=name), orders, variables, start)

        # The port goes first, so that the reference can follow its shuffles and its device.
        if not len(many := run(port, size)):
            return _without_steps(many)
        if many.ranks[0].facts.device == "cpu":
            variables["EVERYRANK_DEVICE"] = "cpu"
        if not len(one := run(reference, 1)):
            return _without_steps(one)
        twins: list[Run] = []
        while (verdict := judge(pair := Pair(one, many, twins))).twins > len(twins):
            shake = shake_for(pair.eps) * (-1) ** len(twins)
            why = ", with noise" + (
                " of the other sign" if twins else ", to see what rounding does"
            )
            twins.append(run(reference, 1, why, shake=shake))
            if len(twins[-1]) < len(one):
                return Verdict(UNKNOWN, f"{one.name} ended early when it was run again")
        if verdict.status == SAME and pair.one.facts.gather:
            probe = run(reference, 1, ", to see where all_gather's result goes", 1, probe=True)
            return habits.gathered_constants(pair, probe) or verdict
        return verdict


def _without_steps(run: Run) -> Verdict:
    if run.stopped:
        return Verdict(
            UNKNOWN, f"{run.name} was stopped", f"{run.stopped[0].upper()}{run.stopped[1:]}."
        )
    if run.failure:
        return Verdict(UNKNOWN, f"{run.name} {run.failure} before a step", "Its error is above.")
    return Verdict(
        UNKNOWN,
        f"{run.name} took no step",
        "No torch.optim.Optimizer was stepped, on some rank at least.",
        "If it resumed a finished run, point it at a new folder.",
    )
