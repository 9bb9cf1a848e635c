"""Make libraries behave in a rank as they would in the caller's own process."""

import multiprocessing.context
import multiprocessing.reduction
import sys
import types
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch.distributed as dist

from everyrank import accelerator
from everyrank._base.imports import wrap
from everyrank._launch.devices import say_once


def meet_at(store: dist.Store) -> Callable[[], None]:
    """Let a launched function make one group after another. Return what undoes that."""
    before = accelerator.open_store
    accelerator.open_store = lambda place, timeout: store
    return lambda: setattr(accelerator, "open_store", before)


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
    def check(create: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
        create(self, *args, **kwargs)
        if self.num_processes == 1:
            say_once(
                "Accelerate doesn't see the other ranks, so each trains alone. On the CPU, write "
                "Accelerator(cpu=True), or for the Trainer use_cpu=True."
            )

    wrap(state.PartialState, "__init__", check)
