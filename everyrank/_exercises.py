"""Run an exercise's check on real ranks, and say how it went."""

import dis
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from everyrank._base.errors import DeadlockError, RankError
from everyrank._base.lessons import OPEN, SOLVED, WRONG
from everyrank._launch.api import launch
from everyrank._launch.limits import checked_world_size

_PATIENCE_SECONDS = 120
_UNTOUCHED = ("NotImplementedError", "")


def check(
    test: Callable[..., object], *args: Any, world_size: int | Iterable[int] = (2, 3)
) -> None:
    """Run ``test(*args)`` on each number of ranks in turn, and print whether it is solved.

    An answer can be right on two ranks by luck, so the exercise is solved only if ``test`` passes
    on every number in ``world_size``. The first one that fails ends the check. A single number is
    for a test that makes sense on no other.

    ``test`` calls the reader's function and asserts on its result. A failed assertion is shown with
    its rank, another exception with its traceback, and a hang with its explanation. A function that
    still has its bare ``raise NotImplementedError`` makes the exercise open, and one that lacks
    its ``return`` is named. None of these raises, so the rest of a notebook still runs.
    """
    given = world_size if isinstance(world_size, Iterable) else [world_size]
    if not (sizes := list(dict.fromkeys(map(checked_world_size, given)))):
        raise ValueError("world_size is empty. Name the numbers of ranks to try, such as (2, 3).")
    for tried, size in enumerate(sizes):
        passes = f"the check passes on {_count_ranks(sizes[:tried])}" if tried else ""
        try:
            launch(test, *args, world_size=size, timeout=_PATIENCE_SECONDS)
        except (DeadlockError, RankError) as error:
            if passes:
                print(f"{WRONG}. {passes.capitalize()}, but not on {size}.", _describe(error, size))
            else:
                print(_first_verdict(test, error, size))
            return
        except (RuntimeError, ValueError) as error:
            if not passes:
                raise
            # Only the number has changed: the machine, its devices or the job are too small.
            print(f"Right so far: {passes}, but can't be run on {size}. {error}")
            return
    print(f"{SOLVED}: the check passes on {_count_ranks(sizes)}.")


def _first_verdict(test: Callable[..., object], error: DeadlockError | RankError, size: int) -> str:
    if isinstance(error, RankError) and (error.raised, error.reason) == _UNTOUCHED:
        return f"{OPEN}: fill in the function above, and run both cells again."
    if silent := next(filter(_lacks_its_return, _used_by(test)), None):
        return f"{WRONG}. {silent.__qualname__} gives back None: it needs a `return`."
    return f"{WRONG}. {_describe(error, size)}"


def _describe(error: DeadlockError | RankError, size: int) -> str:
    if isinstance(error, RankError) and error.raised == "AssertionError" and error.reason:
        return f"On rank {error.rank} of {size}: {error.reason}"
    return str(error)


def _count_ranks(sizes: list[int]) -> str:
    """Write ``2, 3 and 8 ranks``."""
    *others, largest = sorted(sizes)
    listed = f"{', '.join(map(str, others))} and {largest}" if others else largest
    return f"{listed} rank{'s' * (largest > 1)}"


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
