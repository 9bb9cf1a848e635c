"""The optimizer and the loss scale that a config describes."""

from typing import Any

import torch
from torch.optim import Optimizer

from .config import Config

# Out-of-tree accelerators may lack the fused kernels.
_FUSED_ADAM_DEVICES = ("cpu", "cuda", "xpu", "mps")


def optimizer_class(config: Config, device: torch.device) -> tuple[type[Optimizer], dict[str, Any]]:
    """The optimizer that the config describes, and its keyword arguments."""
    kind = config.values["optimizer.type"]
    params = config.section("optimizer.params")
    if kind == "SGD":
        return torch.optim.SGD, params
    # DeepSpeed's "Adam" decouples weight decay, as AdamW does, unless adam_w_mode is false.
    decoupled = params.pop("adam_w_mode", True) or kind == "AdamW"
    # Its own kernels default to no decay; "torch_adam" brings PyTorch's default with it.
    if not params.pop("torch_adam", False):
        params.setdefault("weight_decay", 0.0)
    adam = torch.optim.AdamW if decoupled else torch.optim.Adam
    return adam, params | {"fused": device.type in _FUSED_ADAM_DEVICES or None}


class LossScale:
    """Loss scaling for float16 by DeepSpeed's rule, without making the host wait for the device.

    ``torch.amp.GradScaler`` has no hysteresis or floor, and ranks that hold different experts would
    disagree about an overflow.
    """

    def __init__(self, fp16: dict[str, Any], device: torch.device) -> None:
        self.dynamic = not fp16.get("loss_scale")
        self._window = fp16.get("loss_scale_window", 1000)
        self._hysteresis = fp16.get("hysteresis", 2)
        self._consecutive = fp16.get("consecutive_hysteresis", False)
        self._floor = fp16.get("min_loss_scale", 1)
        self._device = device
        first = fp16.get("loss_scale") or 2.0 ** fp16.get("initial_scale_power", 16)
        self.load({"scale": first, "clean_steps": 0, "hysteresis": self._hysteresis})

    def load(self, state: dict[str, float]) -> None:
        self.value = torch.tensor(float(state["scale"]), device=self._device)
        self._clean = torch.tensor(int(state["clean_steps"]), device=self._device)
        self._left = torch.tensor(int(state["hysteresis"]), device=self._device)

    def state(self) -> dict[str, float]:
        return {
            "scale": self.value.item(),
            "clean_steps": self._clean.item(),
            "hysteresis": self._left.item(),
        }

    def update(self, overflow: torch.Tensor) -> torch.Tensor:
        """Returns whether the scale should have fallen, but was at its floor."""
        if not self.dynamic:
            return torch.zeros_like(overflow)
        shrink = overflow & (self._left <= 1)
        stuck = shrink & (self.value == self._floor)
        grow = ~overflow & (self._clean > 0) & (self._clean % self._window == 0)
        halved = (self.value / 2).clamp(min=self._floor)
        self.value = torch.where(shrink, halved, torch.where(grow, self.value * 2, self.value))
        refill = ~overflow if self._consecutive else grow
        self._left = torch.where(refill, self._hysteresis, self._left - (overflow & ~shrink).long())
        self._clean = torch.where(overflow, 0, self._clean + 1)
        return stuck


class LateCount:
    """A device's integer on its way to the host. Reading it waits for no work queued after it."""

    def __init__(self, count: torch.Tensor) -> None:
        self._value = count.to("cpu", non_blocking=True)
        self._copied = None
        if count.device.type != "cpu":
            self._copied = torch.Event(count.device)
            self._copied.record()

    def __int__(self) -> int:
        if self._copied is not None:
            self._copied.synchronize()
        return int(self._value)
