"""Read an optimizer's settings, and how far its schedulers have come."""

import weakref
from collections.abc import Callable
from numbers import Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer, lr_scheduler

from everyrank._base.imports import wrap
from everyrank._tools.compare.records import Schedule

_CHANGE_NO_RESULT = {"foreach", "fused", "capturable", "differentiable", "initial_lr", "max_lr"}


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [plain(each) for each in value]
        return float(value) if isinstance(value, Real | Tensor) else str(value)

    ignored = _CHANGE_NO_RESULT | {"params", "param_names", "name"}
    return {key: plain(value) for key, value in group.items() if key not in ignored}


class Schedulers:
    def __init__(self) -> None:
        self._made: list[weakref.ref[Any]] = []

    def install(self) -> None:
        for kind in (lr_scheduler.LRScheduler, lr_scheduler.ReduceLROnPlateau):
            wrap(kind, "__init__", self._note)

    def _note(self, make: Callable[..., None], scheduler: Any, *args: Any, **kwargs: Any) -> None:
        make(scheduler, *args, **kwargs)
        self._made.append(weakref.ref(scheduler))

    def of(self, optimizer: Optimizer) -> list[Schedule]:
        """A wrapper of the optimizer, such as Accelerate's, shares its groups."""
        return [
            Schedule(type(each).__name__, float(each.last_epoch), str(getattr(each, "best", "")))
            for each in (made() for made in self._made)
            if each is not None and each.optimizer.param_groups is optimizer.param_groups
        ]
