"""The calls that both engines answer, and the state that either can resume from."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from tqdm import tqdm

from .config import Config, ConfigError
from .experts import common_name, expert_layers

_STATE_VERSION = 1

Schedule = LRScheduler | Callable[[Optimizer], LRScheduler]
Weights = dict[str, torch.Tensor]
Moments = dict[str, dict[str, Any]]  # the optimizer's state, by parameter name


class Engine(nn.Module, ABC):
    """A model with its optimizer, schedule and gradient averaging. :func:`initialize` makes it.

    For every micro-batch, call the engine like the model, then :meth:`backward`, then
    :meth:`step`. ``module`` is the model itself, ``device`` is this rank's device, and
    ``global_steps`` counts optimizer steps.
    """

    optimizer: Optimizer
    lr_scheduler: Any

    def __init__(
        self,
        module: nn.Module,
        config: Config,
        device: torch.device,
        optimizer: Optimizer | None,
        lr_scheduler: Schedule | None,
    ) -> None:
        super().__init__()
        self.module = module
        self.device = device
        self.micro_steps = self.global_steps = self._skipped = 0
        self._config = config
        self._own_optimizer, self._own_scheduler = optimizer is not None, lr_scheduler is not None
        self._routing_seed = torch.initial_seed() if expert_layers(module) else None
        self._dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(config.precision)

    @property
    def skipped_steps(self) -> int:
        """Optimizer steps that changed nothing, because float16 overflowed."""
        self._settle()
        return self._skipped

    def train_batch_size(self) -> int:
        """Samples in one optimizer step, over all ranks."""
        return self._config.batch_size

    def train_micro_batch_size_per_gpu(self) -> int:
        """Samples in one forward pass on one rank."""
        return self._config.micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        """Micro-batches that each rank takes for one optimizer step."""
        return self._config.accumulation_steps

    def gradient_clipping(self) -> float:
        """The largest gradient norm allowed, or 0 for no limit."""
        return self._config.values["gradient_clipping"]

    def zero_optimization_stage(self) -> int:
        """The ZeRO stage, 0 to 3."""
        return self._config.stage

    def get_lr(self) -> list[float]:
        """Each parameter group's learning rate for the coming optimizer step."""
        self._settle()
        return [group["lr"] for group in self.optimizer.param_groups]

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the coming :meth:`step` will update the weights."""
        return (self.micro_steps + 1) % self._config.accumulation_steps == 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model, on float32 inputs whatever the precision.

        At stages 2 and 3, and with experts, even a pass without gradients may communicate, so
        every rank must make it.
        """
        if self._routing_seed is None:
            return self._forward(*args, **kwargs)
        # Routing is random. Noise that depends only on the step lets a resumed run repeat it.
        seed = hash((self._routing_seed, self.micro_steps, dist.get_rank()))
        with forked_random(self.device):
            on_cpu = self.device.type == "cpu"
            source = torch.default_generator if on_cpu else torch.get_device_module(self.device)
            source.manual_seed(seed)
            return self._forward(*args, **kwargs)

    @abstractmethod
    def backward(self, loss: torch.Tensor) -> torch.Tensor:
        """Add the gradient of a micro-batch's mean loss. Returns that loss's share of the step."""

    def step(self) -> None:
        """End a micro-batch. On a step's last one: clip, update, and advance the schedule."""
        self._step()
        if self.is_gradient_accumulation_boundary():
            self.global_steps += 1
            every = self._config.values.get("steps_per_print")
            if every and self.global_steps % every == 0 and dist.get_rank() == 0:
                rates = ", ".join(f"{rate:.3g}" for rate in dict.fromkeys(self.get_lr()))
                tqdm.write(f"step {self.global_steps}: lr {rates}, {self.skipped_steps} skipped")
        self.micro_steps += 1

    @abstractmethod
    def _forward(self, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def _step(self) -> None: ...

    def _settle(self) -> None:
        """Bring the schedule and the count of skipped steps up to date."""

    def _gather_state(self) -> dict[str, Any]:
        """Collective, between optimizer steps. Every rank gets a complete copy, on the CPU.

        Its form does not depend on ranks, stage, precision or engine. ``"model"`` is a plain
        ``state_dict`` with full-precision weights, all experts, and this rank's buffers. The whole
        result loads with ``weights_only=True``.
        """
        self._check_between_steps()
        skipped = self.skipped_steps  # which also brings the schedule up to date
        weights, moments = self._read()
        groups = None
        if self._own_optimizer or self._own_scheduler:
            groups = [
                {key: value for key, value in group.items() if key != "params"}
                for group in self.optimizer.param_groups
            ]
        return {
            "version": _STATE_VERSION,
            "model": _complete(_to_cpu(weights)),
            "optimizer": {
                "kind": self._optimizer_kind(),
                "state": _complete(_to_cpu(moments)),
                "groups": _to_cpu(groups),
            },
            # The config's schedule is a function of the counters.
            "scheduler": _to_cpu(self.lr_scheduler.state_dict()) if self._own_scheduler else None,
            "global_steps": self.global_steps,
            "skipped_steps": skipped,
            "loss_scale": self._loss_scale(),
        }

    def _restore_state(self, state: dict[str, Any]) -> None:
        """Collective. The inverse of :meth:`_gather_state`; every rank passes the whole state.

        A state that doesn't fit raises :class:`ConfigError` before anything is changed.
        """
        self._check_between_steps()
        self._check_fit(state)
        self._settle()
        self.global_steps, self._skipped = state["global_steps"], state["skipped_steps"]
        self.micro_steps = self.global_steps * self.gradient_accumulation_steps()
        self._write(state["model"], state["optimizer"]["state"])
        if state["loss_scale"] is not None and self._loss_scale() is not None:
            self._set_loss_scale(state["loss_scale"])
        if (groups := state["optimizer"]["groups"]) is not None:
            for group, saved in zip(self.optimizer.param_groups, groups, strict=True):
                group.update(copy.deepcopy(saved))
        if self._own_scheduler:
            self.lr_scheduler.load_state_dict(copy.deepcopy(state["scheduler"]))
        elif self.lr_scheduler is not None:
            self._seek_schedule(state["global_steps"] - state["skipped_steps"])

    def _check_between_steps(self) -> None:
        if done := self.micro_steps % self.gradient_accumulation_steps():
            raise RuntimeError(
                f"the engine is {done} of {self.gradient_accumulation_steps()} micro-batches "
                "into an optimizer step, and its state leaves out gradients: finish the step first"
            )

    def _check_fit(self, state: dict[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise ConfigError(
                f"the saved state has version {state.get('version')}, and this everyrank reads "
                f"version {_STATE_VERSION}: use the everyrank that saved it"
            )
        shapes = _complete(
            {
                # DeepSpeed's stage 3 empties a parameter, and keeps its shape beside it.
                common_name(self.module, name): tuple(getattr(tensor, "ds_shape", tensor.shape))
                for name, tensor in self.module.state_dict(keep_vars=True).items()
            }
        )
        saved = {name: tuple(tensor.shape) for name, tensor in state["model"].items()}
        for name in sorted(shapes.keys() | saved.keys()):
            if shapes.get(name) != saved.get(name):
                raise ConfigError(
                    f'the saved state is of another model: "{name}" is {saved.get(name, "absent")} '
                    f"there and {shapes.get(name, 'absent')} here. Use the model that saved it"
                )
        if (kind := state["optimizer"]["kind"]) != self._optimizer_kind():
            raise ConfigError(
                f"the saved state is of {kind}, and this run uses {self._optimizer_kind()}: "
                "use the optimizer that saved it"
            )
        if (state["scheduler"] is not None) != self._own_scheduler:
            raise ConfigError(
                "the saved state has another kind of scheduler: use the one that saved it"
            )

    def _optimizer_kind(self) -> str:
        if self._own_optimizer:
            return type(getattr(self.optimizer, "optimizer", self.optimizer)).__name__
        return self._config.values["optimizer.type"]

    @abstractmethod
    def _read(self) -> tuple[Weights, Moments]:
        """Collective. Unsharded tensors, of all that this rank holds a part of."""

    @abstractmethod
    def _write(self, weights: Weights, moments: Moments) -> None:
        """Collective. Take this rank's part. The counters have been restored already."""

    @abstractmethod
    def _loss_scale(self) -> dict[str, float] | None:
        """The state of a dynamic loss scale, if there is one."""

    @abstractmethod
    def _set_loss_scale(self, state: dict[str, float]) -> None: ...

    @abstractmethod
    def _seek_schedule(self, updates: int) -> None:
        """Put the config's scheduler where it is after so many updates."""


def forked_random(device: torch.device) -> AbstractContextManager[None]:
    """A block whose random draws, on the CPU and on ``device``, are undone at its end."""
    devices = [] if device.type == "cpu" else [device.index or 0]
    return torch.random.fork_rng(devices, device_type=device.type)


def make_contiguous(module: nn.Module) -> None:
    """Undo channels-last, for code that treats a parameter as a flat run of numbers."""
    for parameter in module.parameters():
        parameter.data = parameter.data.contiguous()


def place_state(
    entry: dict[str, Any],
    parameter: torch.Tensor,
    group: dict[str, Any],
    like: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> dict[str, Any]:
    """One parameter's saved optimizer state, on the devices where its optimizer expects it."""
    placed = dict(entry)
    for key, value in entry.items():
        if not isinstance(value, torch.Tensor):
            continue
        if key == "step":
            on_device = group.get("fused") or group.get("capturable")
            placed[key] = value.to(parameter.device if on_device else "cpu", copy=True)
        elif value.shape == parameter.shape:
            placed[key] = like(value, parameter)
        else:
            placed[key] = value.to(parameter.device, copy=True)
    return placed


def _complete(mine: dict[str, Any]) -> dict[str, Any]:
    """Add the entries that only other ranks have. What all ranks have is not sent."""
    names: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(names, set(mine))
    everywhere = set.intersection(*names)
    if all(theirs == everywhere for theirs in names):
        return mine
    covered = everywhere.union(*names[: dist.get_rank()])
    parts: list[Any] = [None] * len(names)
    dist.all_gather_object(parts, {k: v for k, v in mine.items() if k not in covered})
    return mine | {name: value for part in parts for name, value in part.items()}


def _to_cpu(value: Any) -> Any:
    """A copy that later steps leave alone, and that drags no larger buffer into a file."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    if isinstance(value, dict):
        return {key: _to_cpu(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_to_cpu, value))
    return value
