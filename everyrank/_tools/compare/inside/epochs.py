"""Reach the second epoch in a step or two, by cutting the ``DataLoader``'s passes short.

That is where a missing ``set_epoch`` shows, and a scheduler that only one rank steps.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from everyrank._base.imports import wrap


class EpochCutShort(StopIteration):
    """If this ends a script, then it never expected its loader to run out."""


class Epochs:
    def __init__(self) -> None:
        self.in_first_epoch = self.in_next_epoch = self.from_stream = False
        self.limit: int | None = None
        """How many batches a pass may have, once the first epoch has been cut."""
        self.passes: weakref.WeakSet[_Pass] = weakref.WeakSet()
        self._trained_on: Counter[int] = Counter()
        self._per_step = 1

    def install(self) -> None:
        wrap(DataLoader, "__iter__", self._begin)

    def _begin(self, begin: Callable[..., Any], loader: DataLoader[Any]) -> "_Pass":
        self.passes.add(new := _Pass(begin(loader), loader.dataset, self.limit))
        return new

    def after_step(self) -> None:
        """The passes that are still open, and gave a batch for this step, are the training's."""
        if not (feeding := [each for each in self.passes if each.given > each.used and each.open]):
            return
        for each in feeding:
            self._trained_on[id(each.dataset)] += not each.used
            self._per_step = max(self._per_step, each.given - each.used)
            each.used = each.given
        self.from_stream = any(isinstance(each.dataset, IterableDataset) for each in feeding)
        self.in_first_epoch = any(self._trained_on[id(each.dataset)] == 1 for each in feeding)
        self.in_next_epoch = any(each.limit is not None for each in feeding)

    def have_passed_one(self) -> bool:
        return bool(self._trained_on) and (self.in_next_epoch or not self.in_first_epoch)

    def cut(self) -> None:
        """End the open passes. Later ones, an evaluation's too, get enough for two steps."""
        self.limit = 2 * self._per_step + 2
        for each in self.passes:
            each.limit = 0


class _Pass:
    def __init__(self, batches: Any, dataset: Any, limit: int | None) -> None:
        self.__wrapped__, self.dataset, self.limit = batches, dataset, limit
        self.given, self.used, self.open = 0, 0, True

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Any:
        self.open = False
        if self.limit is not None and self.given >= self.limit:
            raise EpochCutShort
        batch = next(self.__wrapped__)
        self.given, self.open = self.given + 1, True
        return batch

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)
