"""DeepSpeed's learning-rate schedules, as functions of the number of updates made.

The arguments have the names that a config gives them. DeepSpeed steps its schedule only after an
update, and from -1, so some of its formulas count ``updates - 1``.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .config import Config


@dataclass(kw_only=True)
class _Warmup:
    warmup_num_steps: int = 1000
    warmup_type: str = "log"

    @property
    def length(self) -> int:
        return max(2, self.warmup_num_steps)

    def risen(self, tick: int) -> float:
        linear = self.warmup_type == "linear"
        return min(1.0, tick / self.length if linear else math.log(tick + 1, self.length))


@dataclass(kw_only=True)
class WarmupLR(_Warmup):
    warmup_min_lr: float = 0.0
    warmup_max_lr: float | None = None

    def rate(self, base: float, updates: int) -> float:
        low, high = self.warmup_min_lr, base if self.warmup_max_lr is None else self.warmup_max_lr
        return low + (high - low) * self.risen(max(0, updates - 1))


@dataclass(kw_only=True)
class WarmupDecayLR(WarmupLR):
    total_num_steps: int
    warmup_max_lr: float | None = 1e-3

    def risen(self, tick: int) -> float:
        if tick < self.length:
            return super().risen(tick)
        return max(0.0, (self.total_num_steps - tick) / max(1, self.total_num_steps - self.length))


@dataclass(kw_only=True)
class WarmupCosineLR(_Warmup):
    total_num_steps: int
    warmup_min_ratio: float = 0.0
    cos_min_ratio: float = 1e-4

    def rate(self, base: float, updates: int) -> float:
        if updates == 0:
            return 0.0
        if updates <= self.length:
            floor, height = self.warmup_min_ratio, self.risen(updates - 1)
        else:
            gone = (updates - self.length) / max(1, self.total_num_steps - self.length)
            floor, height = self.cos_min_ratio, (1 + math.cos(math.pi * min(1, gone))) / 2
        return base * (floor + (1 - floor) * height)


@dataclass(kw_only=True)
class LRRangeTest:
    lr_range_test_min_lr: float = 1e-3
    lr_range_test_step_size: int = 2000
    lr_range_test_step_rate: float = 1.0
    lr_range_test_staircase: bool = False

    def rate(self, base: float, updates: int) -> float:
        size = self.lr_range_test_step_size
        stairs = updates // size if self.lr_range_test_staircase else updates / size
        return self.lr_range_test_min_lr * (1 + self.lr_range_test_step_rate * stairs)


@dataclass(kw_only=True)
class OneCycle:
    cycle_min_lr: float
    cycle_max_lr: float
    cycle_first_step_size: int = 2000
    cycle_second_step_size: int | None = None
    cycle_first_stair_count: int = 0
    cycle_second_stair_count: int | None = None
    cycle_momentum: bool = True
    cycle_min_mom: float = 0.8
    cycle_max_mom: float = 0.9
    decay_step_size: int = 0
    decay_lr_rate: float = 0.0
    decay_mom_rate: float = 0.0

    def rate(self, base: float, updates: int) -> float:
        height, decays = self._position(updates)
        low = self.cycle_min_lr
        return (low + (self.cycle_max_lr - low) * height) / (1 + self.decay_lr_rate * decays)

    def betas(self, updates: int) -> tuple[float, float]:
        """The momentum falls while the rate rises, but for the first update it is the lowest."""
        height, decays = self._position(updates) if updates else (1.0, 0.0)
        high = self.cycle_max_mom
        first = high - (high - self.cycle_min_mom) * height
        return first * (1 + self.decay_mom_rate * decays), 0.99

    def _position(self, updates: int) -> tuple[float, float]:
        """How high in the cycle this is, from 0 to 1, and how many decay steps past its end."""
        up, down = self.cycle_first_step_size, self.cycle_second_step_size
        down = up if down is None else down
        if (past := updates - up - down) >= 0:
            return 0.0, past / self.decay_step_size if self.decay_step_size else 0.0
        steps, length, stairs = updates, up, self.cycle_first_stair_count
        if updates > up:
            steps, length = -past, down
            if self.cycle_second_stair_count is not None:
                stairs = self.cycle_second_stair_count
        return (steps * stairs // length / stairs if stairs else steps / length), 0.0


_CURVES = (WarmupLR, WarmupDecayLR, WarmupCosineLR, LRRangeTest, OneCycle)


def build_scheduler(config: Config, optimizer: Optimizer) -> LRScheduler | None:
    if (kind := config.values.get("scheduler.type")) is None:
        return None
    curve = next(curve for curve in _CURVES if curve.__name__ == kind)
    return Scheduled(optimizer, curve(**config.section("scheduler.params")))


class Scheduled(LRScheduler):
    def __init__(self, optimizer: Optimizer, curve: Any) -> None:
        self.curve = curve
        super().__init__(optimizer)

    def get_lr(self) -> list[float | torch.Tensor]:
        return [self.curve.rate(base, self.last_epoch) for base in self.base_lrs]

    def get_last_lr(self) -> list[float | torch.Tensor]:
        return self.get_lr()  # which, unlike the base class's record, follows a seek

    def step(self, epoch: int | None = None) -> None:
        self.seek(self.last_epoch + 1 if epoch is None else epoch)

    def seek(self, updates: int) -> None:
        """Set the rates that follow so many updates."""
        self.last_epoch = updates
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate
            if "betas" in group and isinstance(self.curve, OneCycle) and self.curve.cycle_momentum:
                group["betas"] = self.curve.betas(updates)

    def state_dict(self) -> dict[str, Any]:
        return {"last_epoch": self.last_epoch, "base_lrs": self.base_lrs}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.base_lrs = state_dict["base_lrs"]
        self.seek(state_dict["last_epoch"])
