"""Python runs this at its start, in every process under ``everyrank watch``.

So the script is run by Python itself, and ranks that it starts are watched too. Nothing is imported
before the script imports torch, which reads variables that the script may set first.
"""

import contextlib
import json
import os
import sys
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from typing import Any

_AT_START = dict(os.environ)


def _load_import_hook() -> Any:
    """By its path, since another Python, which the script may start, need not have everyrank."""
    file = os.path.join(os.path.dirname(__file__), "..", "..", "..", "_base", "imports.py")
    spec: Any = spec_from_file_location("imports", file)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module.after_import


def _attach(_: object) -> None:
    try:
        from everyrank._tools.watch.attach import attach

        attach(_AT_START)
    except Exception as error:
        print(f"everyrank: this process is not watched: {error!r}", file=sys.stderr)
    _call_guest("after_torch")


def _call_guest(function: str) -> None:
    if guest := json.loads(os.environ.get("EVERYRANK_WATCH") or "{}").get("guest"):
        getattr(import_module(guest), function)()


def _run_the_one_that_this_hides() -> None:
    here, this = os.path.dirname(__file__), sys.modules.pop(__name__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _load_import_hook()("torch", _attach)
    _run_the_one_that_this_hides()
    with contextlib.suppress(ImportError):
        _call_guest("at_start")
