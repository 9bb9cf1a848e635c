"""Make libraries behave in a rank as they would in the caller's own process."""

import functools
import importlib.abc
import multiprocessing.context
import multiprocessing.reduction
import sys
import types
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

import cloudpickle

from everyrank.accelerator import say_once


def after_import(name: str, change: Callable[[types.ModuleType], None]) -> None:
    """Change a module without paying for its import in ranks that never use it."""

    class Finder(importlib.abc.MetaPathFinder):
        def find_spec(self, wanted: str, path: Sequence[str] | None, target: Any = None) -> Any:
            if wanted != name:
                return None
            others = (each for each in sys.meta_path if each is not self)
            spec: ModuleSpec | None = next(
                filter(None, (f.find_spec(name, path) for f in others)), None
            )
            if spec and spec.loader:
                load = spec.loader.exec_module

                def load_and_change(module: types.ModuleType) -> None:
                    load(module)
                    change(module)

                vars(spec.loader)["exec_module"] = load_and_change
            return spec

    if name in sys.modules:
        change(sys.modules[name])
    else:
        sys.meta_path.insert(0, Finder())


def send_definitions_to_workers() -> None:
    """A spawned worker can't import a class from a cell, or from a script with no main guard."""

    def by_value(_: object, obj: Any) -> Any:
        is_own = isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__"
        if is_own and multiprocessing.context.get_spawning_popen():
            return _define, (cloudpickle.dumps(obj),)
        return NotImplemented

    setattr(multiprocessing.reduction.ForkingPickler, "reducer_override", by_value)  # noqa: B010


def _define(pickled: bytes) -> Any:
    defined = cloudpickle.loads(pickled)
    setattr(sys.modules["__main__"], defined.__name__, defined)  # Its instances go back by name.
    return defined


def warn_if_accelerate_trains_alone(state: types.ModuleType) -> None:
    create = state.PartialState.__init__

    @functools.wraps(create)
    def create_and_check(self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        if self.num_processes == 1:
            say_once(
                "Accelerate doesn't see the other ranks, so each trains alone. On the CPU, write "
                "Accelerator(cpu=True), or for the Trainer use_cpu=True."
            )

    state.PartialState.__init__ = create_and_check
