"""Run an exercise's check on real ranks, and say how it went."""

import dis
import inspect
import itertools
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

from everyrank._errors import DeadlockError, RankError
from everyrank._launch.api import launch
from everyrank._lessons import OPEN, SOLVED, WRONG

_PATIENCE_SECONDS = 120
_UNTOUCHED = ("NotImplementedError", "")


def check(test: Callable[..., object], *args: Any, world_size: int = 2) -> None:
    """Run ``test(*args)`` on ``world_size`` ranks, and print whether the exercise is solved.

    ``test`` calls the reader's function and asserts on its result. A failed assertion is shown with
    its rank, another exception with its traceback, and a hang with its explanation. A function that
    still has its bare ``raise NotImplementedError`` makes the exercise open, and one that lacks
    its ``return`` is named. None of these raises, so the rest of a notebook still runs.
    """
    try:
        launch(test, *args, world_size=world_size, timeout=_PATIENCE_SECONDS)
    except (DeadlockError, RankError) as error:
        if isinstance(error, RankError) and (error.raised, error.reason) == _UNTOUCHED:
            print(f"{OPEN}: fill in the function above, and run both cells again.")
        elif silent := next(filter(_lacks_its_return, _used_by(test)), None):
            print(f"{WRONG}. {silent.__qualname__} gives back None: it needs a `return`.")
        elif isinstance(error, DeadlockError):
            print(f"{WRONG}. {error}")
        elif error.raised == "AssertionError" and error.reason:
            print(f"{WRONG}. On rank {error.rank} of {world_size}: {error.reason}")
        else:
            print(f"{WRONG}. {error}")
    else:
        print(f"{SOLVED}: the check passes on {world_size} rank{'s' * (world_size > 1)}.")


def _used_by(test: Callable[..., object]) -> Iterator[FunctionType]:
    """Yield the functions and methods of the test's own module that it names, however remotely."""
    found: list[Any] = [test]
    for each in found:
        if isinstance(each, type):
            more = [getattr(each, name) for name in vars(each) if hasattr(each, name)]
        elif isinstance(function := inspect.unwrap(each), FunctionType):
            yield function
            more = [function.__globals__.get(name) for name in _names(function.__code__)]
        else:
            continue
        for other in more:
            own = isinstance(other, type | FunctionType) and other.__module__ == test.__module__
            if own and other not in found:
                found.append(other)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _lacks_its_return(function: FunctionType) -> bool:
    """Whether its signature promises a value, and every way out of it returns None."""
    if function.__annotations__.get("return") in (None, "None"):
        return False
    returns = [
        (last.opname, last.argval) == ("LOAD_CONST", None) and not step.is_jump_target
        if step.opname == "RETURN_VALUE"
        else step.argval is None
        for last, step in itertools.pairwise(dis.get_instructions(function))
        if step.opname in ("RETURN_VALUE", "RETURN_CONST")
    ]
    return bool(returns) and all(returns) and not inspect.isgeneratorfunction(function)
