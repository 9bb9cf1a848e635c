"""Change a library's functions, and do so on its import, so that only its users pay for that."""

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """``around`` gets the original, and then the call's arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)


def find_with_later(
    finder: Any, name: str, path: Sequence[str] | None, target: ModuleType | None
) -> ModuleSpec | None:
    """Return what the finders after ``finder`` make of a module."""
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]
    specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
    return next(filter(None, specs), None)


def after_import(name: str, change: Callable[[ModuleType], None]) -> None:
    class Finder:
        def find_spec(
            self, wanted: str, path: Sequence[str] | None, target: ModuleType | None = None
        ) -> ModuleSpec | None:
            spec = find_with_later(self, name, path, target) if wanted == name else None
            if spec is not None and spec.loader is not None:
                load = spec.loader.exec_module

                def load_and_change(module: ModuleType) -> None:
                    load(module)
                    if module.__name__ == name:  # One loader may serve many modules.
                        change(module)

                vars(spec.loader)["exec_module"] = load_and_change
            return spec

    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, Finder())
