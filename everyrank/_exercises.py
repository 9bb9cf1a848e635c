"""Run an exercise's check on real ranks, and say how it went."""

from collections.abc import Callable
from typing import Any

from everyrank._errors import DeadlockError, RankError
from everyrank._launch.api import launch
from everyrank._lessons import OPEN, SOLVED, WRONG

_PATIENCE_SECONDS = 120


def check(test: Callable[..., object], *args: Any, world_size: int = 2) -> None:
    """Run ``test(*args)`` on ``world_size`` ranks, and print whether the exercise is solved.

    ``test`` calls the reader's function and asserts on its result. A failed assertion is shown with
    its rank, another exception with its traceback, and a hang with its explanation. A function that
    still has its bare ``raise NotImplementedError`` makes the exercise open. None of these raises,
    so the rest of a notebook still runs.
    """
    try:
        launch(test, *args, world_size=world_size, timeout=_PATIENCE_SECONDS)
    except DeadlockError as error:
        print(f"{WRONG}. {error}")
    except RankError as error:
        if error.raised == "NotImplementedError" and not error.reason:
            print(f"{OPEN}: fill in the function above, and run both cells again.")
        elif error.raised == "AssertionError" and error.reason:
            print(f"{WRONG}. On rank {error.rank} of {world_size}: {error.reason}")
        else:
            print(f"{WRONG}. {error}")
    else:
        print(f"{SOLVED}: the check passes on {world_size} rank{'s' * (world_size > 1)}.")
