"""What the planner's own processes do. A fake group must not replace the caller's real one."""

import contextlib
import gc
import os
import traceback
import warnings
from collections.abc import Iterator

from everyrank._tools.plan import layouts, models
from everyrank._tools.plan.rehearsal import rehearse
from everyrank._tools.plan.request import PlanError, Request, Shape
from everyrank._tools.plan.results import Rehearsal, Survey
from everyrank._torch import fake
from everyrank._trace.sites import owner


def survey(request: Request) -> Survey | str:
    """Return the reason, if the model can't be built."""
    try:
        with _quietly():
            subject = models.build(request)
            shapes, notes = layouts.shapes(subject, request)
            count = sum(p.numel() for p in subject.model.parameters())
    except PlanError as error:
        return str(error)
    except (Exception, SystemExit) as error:
        return f"The model can't be built on the meta device: {_reason(error)}"
    return Survey(subject.name, count, subject.batch, subject.length, shapes, subject.notes + notes)


def take_turns(tasks: list[tuple[Request, Shape]], workers: int) -> list[list[Rehearsal] | str]:
    """Rehearse this process's share of the tasks. One that fails gives its reason."""
    results: list[list[Rehearsal] | str] = []
    for request, shape in tasks[int(os.environ["RANK"]) :: workers]:
        gc.collect()
        gc.disable()  # What only a collection frees must count, and alike in every run.
        try:
            with _quietly():
                results.append(rehearse(request, shape))
        except Exception as error:
            results.append(_reason(error))
        finally:
            gc.enable()
    return results


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The model is built once for each layout, and what it prints would spoil ``--json``."""
    with open(os.devnull, "w") as nowhere, warnings.catch_warnings(action="ignore"):  # noqa: SIM117
        with contextlib.redirect_stdout(nowhere):
            yield


def _reason(error: BaseException) -> str:
    if isinstance(error, PlanError):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if owner(f.filename) in ("reader", "library") and f.line]
    own = [f for f in theirs if owner(f.filename) == "reader"] or theirs
    where = (
        f", at {os.path.basename(own[-1].filename)}, line {own[-1].lineno}: {own[-1].line}"
        if own
        else ""
    )
    if isinstance(error, fake.NEEDS_VALUES):
        return f"it needs a tensor's values, and a rehearsal has only shapes{where}"
    if isinstance(error, ModuleNotFoundError) and error.name == "peft":
        return "LoRA needs peft: python -m pip install peft"
    text = traceback.format_exception_only(error)[-1].strip().partition("\n")[0][:300]
    return f"{text}{where}"
