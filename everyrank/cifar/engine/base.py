"""The calls that both engines answer, and the state that either can resume from."""

import copy
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from tqdm import tqdm

from .config import Config, ConfigError
from .experts import common_name, expert_layers, is_divided, own_name
from .files import Folder, on_rank_0, read_checkpoint, save_whole, write_checkpoint
from .parts import own_part

_STATE_VERSION = 1
_MOST_SKIPS = 20  # in a row, at a loss scale that is fixed

Schedule = LRScheduler | Callable[[Optimizer], LRScheduler]
Weights = dict[str, torch.Tensor]
Moments = dict[str, dict[str, Any]]  # the optimizer's state, by parameter name


class Engine(nn.Module, ABC):
    """A model with its optimizer, schedule and gradient averaging. :func:`initialize` makes it.

    For every micro-batch, call the engine like the model, then :meth:`backward`, then
    :meth:`step`. ``module`` is the model itself, ``device`` is this rank's device, and
    ``global_steps`` counts optimizer steps. ``global_rank`` and ``world_size`` are the group's.
    ``local_rank`` is the device's index, or on the CPU, the rank's number on its machine.

    ``module.state_dict()`` is the whole model up to stage 2, on any rank. At stage 3, or with
    experts on several ranks, it raises: use :meth:`save_16bit_model` or :meth:`save_checkpoint`.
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
        self.global_rank, self.world_size = dist.get_rank(), dist.get_world_size()
        on_this_machine = int(os.environ.get("LOCAL_RANK") or 0)
        self.local_rank = on_this_machine if device.index is None else device.index
        self.micro_steps = self.global_steps = self._skipped = 0
        self._skips_in_a_row = 0
        self._hopeless: str | None = None  # why skipping more steps would not help
        self._unscheduled = 0  # updates that a load left out of the config's schedule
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

    def fp16_enabled(self) -> bool:
        """Whether the config asks for float16."""
        return self._config.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        """Whether the config asks for bfloat16."""
        return self._config.precision == "bf16"

    def get_lr(self) -> list[float]:
        """Each parameter group's learning rate for the coming optimizer step."""
        self._settle()
        return [group["lr"] for group in self.optimizer.param_groups]

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the coming :meth:`step` will update the weights."""
        return (self.micro_steps + 1) % self._config.accumulation_steps == 0

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model, on float32 inputs whatever the precision.

        At stage 3, and with experts, even a pass without gradients may communicate, so every
        rank must make it.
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
        """End a micro-batch. On a step's last one: clip, update, and advance the schedule.

        In float16 it raises ``FloatingPointError`` if gradients overflow at the lowest loss scale,
        or in 20 steps in a row at a fixed one.
        """
        self._step()
        ends_step = self.is_gradient_accumulation_boundary()
        self.micro_steps += 1
        if not ends_step:
            return
        self.global_steps += 1
        if self._hopeless:
            raise FloatingPointError(
                f"steps are being skipped, because gradients are not finite {self._hopeless}. "
                "Lower the learning rate, scale the loss or the inputs down, or train in bf16"
            )
        every = self._config.values.get("steps_per_print")
        if every and self.global_steps % every == 0 and dist.get_rank() == 0:
            rates = ", ".join(f"{rate:.3g}" for rate in dict.fromkeys(self.get_lr()))
            tqdm.write(f"step {self.global_steps}: lr {rates}, {self.skipped_steps} skipped")

    def save_16bit_model(self, save_dir: Folder, save_filename: str = "pytorch_model.bin") -> bool:
        """Write the whole model's ``state_dict``, at any stage. Call it on every rank.

        As in DeepSpeed, parameters have the precision of training, which may be float32.
        """
        if self._config.stage == 3 or any(map(is_divided, self.module.modules())):
            whole = self._gather_state()["model"]
            weights = {own_name(self.module, name): value for name, value in whole.items()}
        else:  # Without communication, since here DeepSpeed lets rank 0 make the call alone.
            weights = _to_cpu(self.module.state_dict())
        if dist.get_rank() == 0:
            buffers = dict(self.module.named_buffers(remove_duplicate=False))
            for name in weights.keys() - buffers.keys():
                if self._dtype and weights[name].is_floating_point():
                    weights[name] = weights[name].to(self._dtype)
            save_whole(weights, Path(save_dir, save_filename))
        return True

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
    ) -> bool:
        """Save the run as of its last optimizer step, in ``save_dir/tag``. Call it on every rank.

        ``tag`` is ``global_step<N>`` by default. Rank 0 writes the file, with its ``client_state``.
        """
        content = {
            "state": self._gather_state(),
            "rates": self.get_lr(),
            "unscheduled": self._unscheduled,
            "client_state": client_state or {},
        }
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        on_rank_0(lambda: write_checkpoint(content, save_dir, name, save_latest))
        return True

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str, dict[str, Any]] | tuple[None, None]:
        """Load what :meth:`save_checkpoint` wrote, on any ranks, stage and engine. Collective.

        Returns the file's path and its ``client_state``, or ``(None, None)`` if there is no ``tag``
        and no latest checkpoint. The flags are DeepSpeed's. A checkpoint that is damaged or doesn't
        fit raises :class:`ConfigError`, and changes nothing. It is a pickle: load only your own.
        """
        if (found := on_rank_0(lambda: read_checkpoint(load_dir, tag))) is None:
            return None, None
        path, content = found
        saved, now = content["state"], self._gather_state()
        with_optimizer = load_optimizer_states and not load_module_only
        with_schedule = load_lr_scheduler_states and not load_module_only

        state = now | {"model": saved["model"]} if load_module_only else dict(saved)
        if not load_module_strict:
            state["model"] = {k: saved["model"].get(k, own) for k, own in now["model"].items()}
        if not with_optimizer:
            state["optimizer"], state["loss_scale"] = now["optimizer"], now["loss_scale"]
        unscheduled = content["unscheduled"]
        if not with_schedule:
            state["scheduler"] = now["scheduler"]
            unscheduled = self._unscheduled + _updates(state) - _updates(now)
        self._restore_state(state, unscheduled)
        if with_optimizer and self.lr_scheduler is None:  # The program may have changed them.
            # DeepSpeed gives experts further groups, in the order of those that they came from.
            rates = itertools.cycle(content["rates"])
            for group in self.optimizer.param_groups:
                group["lr"] = next(rates)
        return path, content["client_state"]

    @abstractmethod
    def _forward(self, *args: Any, **kwargs: Any) -> Any: ...

    @abstractmethod
    def _step(self) -> None: ...

    def _settle(self) -> None:
        """Bring the schedule and the count of skipped steps up to date."""

    def _count_update(self, skipped: bool, at_lowest_scale: bool) -> None:
        """DeepSpeed gives up at the lowest scale too, but not at stage 0 or with a fixed scale."""
        self._skipped += skipped
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        if skipped and at_lowest_scale:
            self._hopeless = 'even at the lowest loss scale, "fp16.min_loss_scale"'
        elif self._skips_in_a_row >= _MOST_SKIPS and self._loss_scale() is None:
            self._hopeless = f'{_MOST_SKIPS} times in a row, at a fixed "fp16.loss_scale"'

    def _gather_state(self) -> dict[str, Any]:
        """Collective. Every rank gets a complete copy, on the CPU, without pending gradients.

        Its form does not depend on ranks, stage, precision or engine. ``"model"`` is a plain
        ``state_dict`` with full-precision weights, all experts, and this rank's buffers. The whole
        result loads with ``weights_only=True``.
        """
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

    def _restore_state(self, state: dict[str, Any], unscheduled: int = 0) -> None:
        """Collective. The inverse of :meth:`_gather_state`; every rank passes the whole state.

        A state that doesn't fit raises :class:`ConfigError` before anything is changed.
        """
        self._check_between_steps()
        self._check_fit(state)
        self._settle()
        self.global_steps, self._skipped = state["global_steps"], state["skipped_steps"]
        self._skips_in_a_row, self._hopeless, self._unscheduled = 0, None, unscheduled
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
            self._seek_schedule(_updates(state) - unscheduled)

    def _check_between_steps(self) -> None:
        if done := self.micro_steps % self.gradient_accumulation_steps():
            raise RuntimeError(
                f"the engine is {done} of {self.gradient_accumulation_steps()} micro-batches "
                "into an optimizer step, whose gradients would be kept: finish the step first"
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
                for name, tensor in own_part(self.module, keep_vars=True).items()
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


def _updates(state: dict[str, Any]) -> int:
    return state["global_steps"] - state["skipped_steps"]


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
