"""The caller's prompt, at which a rank's debugger reads its commands."""

import contextlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from everyrank._launch.cells import in_notebook, shell

# The pytest plugin sets these two.
uncaptured: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
debugs_failures = False


class Prompt(NamedTuple):
    rank: int
    text: str


class Answer(NamedTuple):
    line: str | None
    """None if there is nobody to ask."""


def is_there() -> bool:
    if in_notebook():
        return True
    with contextlib.suppress(ValueError, AttributeError):  # Standard input is closed, or None.
        return sys.stdin.isatty() or uncaptured is not contextlib.nullcontext
    return False


def wants_post_mortem() -> bool:
    """After IPython's ``%pdb on``, or under ``pytest --pdb``."""
    return debugs_failures or bool(getattr(shell(), "call_pdb", False))


def ask(prompt: Prompt) -> Answer:
    if not is_there():
        return Answer(None)
    with uncaptured():
        print(prompt.text, end="", flush=True)
        try:
            return Answer(input(f"(Pdb, rank {prompt.rank}) "))
        except (EOFError, KeyboardInterrupt):
            print()
            return Answer("quit")
        except NotImplementedError:  # A kernel whose client takes no input, such as nbconvert.
            return Answer(None)
