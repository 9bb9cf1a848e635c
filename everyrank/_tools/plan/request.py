"""What the planner was asked, once it is known to make sense."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

GB = 10**9
MOST_DEVICES, MOST_TOKENS = 16_384, 2**24
PRECISIONS, OPTIMIZERS = ("mixed", "bfloat16", "float32"), ("adamw", "momentum", "sgd")
DEFAULT_LENGTH = 2048


class PlanError(ValueError):
    """There is no plan. The message says why, and what to do."""


@dataclass(frozen=True)
class Request:
    model: str | Callable[..., Any]
    devices: int
    memory: int
    """Bytes of one device."""
    length: int | None
    batch: int | None
    per_machine: int
    precision: str
    optimizer: str
    lora: int | None
    tflops: float
    links: tuple[float, float]

    def __post_init__(self) -> None:
        for name, most in (
            ("devices", MOST_DEVICES),
            ("length", MOST_TOKENS),
            ("batch", MOST_TOKENS),
            ("per_machine", MOST_DEVICES),
            ("lora", 4096),
        ):
            value = getattr(self, name)
            optional = value is None and name in ("length", "batch", "lora")
            if not (optional or (type(value) is int and 1 <= value <= most)):
                name = name.replace("_", "-")
                raise PlanError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")
        if self.devices > self.per_machine and self.devices % self.per_machine:
            raise PlanError(
                f"{self.devices} devices don't fill machines of {self.per_machine}. Say how many "
                "each has, with --per-machine."
            )
        for name, known in (("precision", PRECISIONS), ("optimizer", OPTIMIZERS)):
            if (value := getattr(self, name)) not in known:
                raise PlanError(f"{name} must be one of {', '.join(known)}, not {value!r}.")
        speeds = (self.tflops, *self.links)
        if len(speeds) != 3 or not all(0 < speed < math.inf for speed in speeds):
            raise PlanError("tflops must be a positive number, and links two positive numbers.")


def bytes_in(memory: float | str) -> int:
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+|\d\.?\d*e-\d+)\s*(gb?|gib)?\s*", str(memory), re.I)
    if not found or not 0 < float(found[1]) <= 10_000:
        raise PlanError(
            f"memory must be one device's, up to 10,000 GB, as in 80, 80GB or 80GiB: "
            f"not {memory!r}."
        )
    return max(1, round(float(found[1]) * (2**30 if (found[2] or "").lower() == "gib" else GB)))


@dataclass(frozen=True)
class Shape:
    """A mesh of ``replicas x shards x tensor`` ranks. Without shards, the model is under DDP."""

    replicas: int
    shards: int = 0
    tensor: int = 1
    checkpointing: bool = False
    zero: bool = False

    @property
    def devices(self) -> int:
        return self.replicas * (self.shards or 1) * self.tensor

    @property
    def name(self) -> str:
        if self.tensor > 1:
            return f"TP {self.tensor}" + f" x FSDP {self.shards}" * (self.shards > 1)
        if self.shards:
            return f"hybrid {self.replicas} x {self.shards}" if self.replicas > 1 else "FSDP"
        return "ZeRO 1" if self.zero else "DDP" if self.replicas > 1 else "one device"
