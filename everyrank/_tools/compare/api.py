"""Make the runs that a verdict takes: the port, the reference, and twins where there is doubt."""

import errno
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from everyrank._base.channel import FolderChannel
from everyrank._tools.compare import confine
from everyrank._tools.compare.confine.downloads import shared_caches
from everyrank._tools.compare.judge import habits, judge, ranks
from everyrank._tools.compare.output import Progress
from everyrank._tools.compare.pair import Pair
from everyrank._tools.compare.records import RATES, SAME, UNKNOWN, Orders, Run, Verdict
from everyrank._tools.compare.runs import Runner, Script
from everyrank._tools.compare.tolerance import shake_for

_REFUSALS = [os.strerror(each) for each in (errno.EROFS, errno.EACCES, errno.EXDEV, errno.EBUSY)]


class Question(NamedTuple):
    port: Script
    reference: Script
    size: int
    steps: int
    accept_lr: bool = False


def compare(
    question: Question, agrees: Callable[[str], bool], start: Callable[..., Any] = subprocess.Popen
) -> Verdict:
    """If the runs can't be confined, ``agrees`` is told why, and says whether to make them."""
    scratch, progress = Path(tempfile.mkdtemp(prefix="")), Progress()
    try:
        try:
            caches: dict[str, str] = {}
            for way in confine.working(scratch, question.port.command):
                caches = caches or shared_caches(scratch)
                verdict, last = _compare(question, Runner(scratch, way, progress, start, caches))
                if not (verdict.status == UNKNOWN and _was_refused(last)):
                    break
                verdict.cause = (
                    "Perhaps it was kept from changing one of your files. Have it write to a new "
                    "folder, given as a relative path or in an argument."
                )
        except confine.Unavailable as why:
            if not agrees(str(why)):
                cause = "To let it run several times on your real files, add --allow-unconfined."
                return Verdict(UNKNOWN, "The script was not started", "", cause)
            verdict, last = _compare(question, Runner(scratch, confine.unconfined, progress, start))
            if verdict.status != SAME:
                verdict.notes.append("A later run may have resumed from an earlier one's files.")
        if verdict.status == UNKNOWN and (last.failure or not len(last)) and last.last_lines:
            progress.say(f"The last lines of {last.name}:\n{last.last_lines}\n")
        return verdict
    finally:
        progress.say()
        confine.remove(scratch)


def _was_refused(run: Run) -> bool:
    return bool(run.failure) and any(words in run.last_lines for words in _REFUSALS)


def _compare(question: Question, runner: Runner) -> tuple[Verdict, Run]:
    """Return the verdict, and the run whose output may explain a failure."""
    port, reference, size, steps, accept_lr = question

    def run(script: Script, size: int, why: str = "", steps: int = steps, **how: Any) -> Run:
        name = f"{script.name} on {size} ranks" if size > 1 else f"{script.name} on one rank"
        runner.progress.running(why or name)
        folder = str(runner.scratch / "run")
        orders = Orders(folder, steps, size, os.getpid(), follows=size == 1, **how)
        return runner.record(script._replace(name=name), orders)

    # The port goes first, so that the reference can follow its shuffles, its device and its rates.
    if not len(many := run(port, size)):
        return _without_steps(many), many
    first = many.ranks[0]
    if first.facts.device == "cpu":
        runner.variables["EVERYRANK_DEVICE"] = "cpu"
    if accept_lr:
        FolderChannel(runner.scratch).post(RATES, [step.rates() for step in first.steps])
    like_port: dict[str, Any] = {"keeps_batch_norm": not first.facts.batch_norm}
    if not len(one := run(reference, 1, **like_port)):
        return ranks.without_reference(many) or _without_steps(one), one
    twins: list[Run] = []
    while (verdict := judge(pair := Pair(one, many, twins))).twins > len(twins):
        shake = shake_for(pair.eps) * (-1) ** len(twins)
        why = "with the noise turned round" if twins else "again with noise"
        twins.append(run(reference, 1, why, shake=shake, **like_port))
        if len(twins[-1]) < len(one):
            return Verdict(UNKNOWN, f"{one.name} ended early when it was run again"), twins[-1]
    if verdict.status == SAME and pair.one.facts.gather:
        probe = run(reference, 1, "again to follow all_gather", 1, probe=True, **like_port)
        verdict = habits.gathered_constants(pair, probe) or verdict
    if accept_lr:
        verdict.notes.append("The reference was given the port's learning rates.")
    return verdict, many if many.failure else one


def _without_steps(run: Run) -> Verdict:
    if run.stopped:
        return Verdict(
            UNKNOWN, f"{run.name} was stopped", f"{run.stopped[0].upper()}{run.stopped[1:]}."
        )
    shown = "Its last lines are above." if run.last_lines else "It printed nothing."
    if run.failure:
        return Verdict(UNKNOWN, f"{run.name} {run.failure} before a step", shown)
    evidence = f"It ended before a torch.optim.Optimizer was stepped on every rank. {shown}"
    return Verdict(UNKNOWN, f"{run.name} took no step", evidence)
