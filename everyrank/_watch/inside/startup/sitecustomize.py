"""Python runs this at its start, in every process under ``everyrank watch``.

So the script is run by Python itself, and ranks that it starts are watched too. Nothing is imported
before the script imports torch, which reads variables that the script may set first.
"""

import contextlib
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

_AT_START = dict(os.environ)


class _AfterTorch:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_attach(module: ModuleType) -> None:
                load(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _attach()
                    _call_guest("after_torch")

            spec.loader.exec_module = load_and_attach  # type: ignore[method-assign]
        return spec


def _attach() -> None:
    try:
        from everyrank._watch.inside.attach import attach

        attach(_AT_START)
    except Exception as error:
        print(f"everyrank: this process is not watched: {error!r}", file=sys.stderr)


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
    sys.meta_path.insert(0, _AfterTorch())
    _run_the_one_that_this_hides()
    # Another Python, which the script may start, need not have everyrank.
    with contextlib.suppress(ImportError):
        _call_guest("at_start")
