"""Stand between a script and one of the functions that it calls."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from everyrank._watch import sites
from everyrank._watch.judge.phrases import printable


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """``around`` gets the original, and then the call's arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def readers_line() -> str:
    site = sites.with_source(sites.find_site(sys._getframe()))
    return printable(f"{site.file}:{site.line}: {site.text}") if site else ""


def called_by_reader() -> bool:
    owners = (sites.owner(frame.f_code.co_filename) for frame in sites.stack_of(sys._getframe()))
    return next((owner for owner in owners if owner in ("reader", "library")), "") == "reader"
