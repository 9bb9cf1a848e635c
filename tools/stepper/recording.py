"""Run the beginning of a lesson, and record one of its statements."""

import ast
import contextlib
import io
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import nn

from everyrank import Timeline, record
from everyrank._base.lessons import LessonError, find_lesson
from tools import ENVIRONMENT


def run_lesson(
    name: str, until: str, observe: Callable[[Any], None] | None = None
) -> tuple[dict[str, Any], Timeline]:
    """Run a lesson as far as the first statement that contains the text ``until``.

    Return the lesson's variables, and the timeline of that statement. ``observe`` is given every
    model that the lesson's ``make_model`` returns, to put hooks on it.
    """
    lesson = find_lesson(name)
    source = lesson.read()
    statements = ast.parse(source).body
    found = [until in (ast.get_source_segment(source, each) or "") for each in statements]
    if not any(found):
        raise LessonError(
            f"{lesson.script} no longer contains {until!r}: see tools/stepper/runs.py"
        )
    *before, last = statements[: found.index(True) + 1]
    variables: dict[str, Any] = {"__name__": "__main__"}

    def execute(statement: ast.stmt) -> None:
        exec(compile(ast.Module([statement], []), lesson.script, "exec"), variables)
        if observe and isinstance(statement, ast.FunctionDef) and statement.name == "make_model":
            variables["make_model"] = _observed(variables["make_model"], observe)

    with mock.patch.dict("os.environ", ENVIRONMENT), contextlib.redirect_stdout(io.StringIO()):
        for statement in before:
            execute(statement)
        with record() as timeline:
            execute(last)
    return variables, timeline


def _observed(
    make_model: Callable[..., nn.Module], observe: Callable[[Any], None]
) -> Callable[..., nn.Module]:
    def make_observed_model(*args: Any, **kwargs: Any) -> nn.Module:
        observe(model := make_model(*args, **kwargs))
        return model

    return make_observed_model
