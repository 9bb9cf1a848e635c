"""The real DeepSpeed engine, behind the same calls.

Its own checkpoints load only with the same ranks and stage, so its state is read and written here
tensor by tensor. Its ``safe_get_*`` and ``safe_set_*`` functions leave out stage 0, a fresh
optimizer and sizes that the ranks don't divide, so this file also uses internals of DeepSpeed 0.20.
"""

import functools
import importlib
import importlib.util
import io
import logging
import os
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

from .base import Engine, Moments, Schedule, Weights, make_contiguous, place_state
from .config import Config, ConfigError
from .config_keys import KEYS
from .experts import MixtureOfExperts, common_name, expert_layers
from .optim import optimizer_class
from .parts import own_part

# In elements. With DeepSpeed's default, ten times this, one bucket of float32 is 2 GB.
_EXAMPLES_BUCKETS = {"reduce_bucket_size": 50_000_000, "allgather_bucket_size": 50_000_000}
_known_worlds: weakref.WeakSet[Any] = weakref.WeakSet()


class DeepSpeedEngine(Engine):
    def __init__(
        self,
        module: nn.Module,
        config: Config,
        device: torch.device,
        parameters: list[Any],
        optimizer: Optimizer | None,
        lr_scheduler: Schedule | None,
    ) -> None:
        super().__init__(module, config, device, optimizer, lr_scheduler)
        if any(isinstance(layer, MixtureOfExperts) for layer in expert_layers(module)):
            raise ConfigError('these experts were built for the torch engine: pass engine="torch"')
        deepspeed = load_deepspeed(device)
        make_contiguous(module)
        if lr_scheduler is None and config.passes_on("scheduler"):
            # From the config, DeepSpeed would hand it ZeRO's wrapper, which PyTorch refuses.
            kind = getattr(torch.optim.lr_scheduler, config.values["scheduler.type"])
            lr_scheduler = functools.partial(kind, **config.section("scheduler.params"))
        try:
            with _quietly():
                real, self.optimizer, _, self.lr_scheduler = deepspeed.initialize(
                    model=module,
                    optimizer=optimizer,
                    model_parameters=parameters,
                    lr_scheduler=lr_scheduler,
                    config=library_config(config, device, own_optimizer=optimizer is not None),
                )
        except (AssertionError, ValueError) as error:
            raise ConfigError(f"DeepSpeed refused the config: {error}") from error
        # As a submodule it would put every weight into state_dict() a second time.
        self._real: Any
        vars(self)["_real"] = real
        # At stage 0, DeepSpeed 0.20.3 divides float16 gradients by the loss scale without having
        # multiplied the loss by it, and the model hardly learns. Asking keeps a fix harmless.
        probe = torch.ones((), requires_grad=True).clone()
        suspect = config.precision == "fp16" and config.stage == 0
        self._scales_loss = suspect and real.scale(probe) is probe
        if config.precision == "fp16" and config.stage > 0:
            _scaler(real).raise_error_at_min_scale = False  # Ours says what to do about it.

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._real(*map(self._cast, args), **{k: self._cast(v) for k, v in kwargs.items()})

    def _cast(self, value: Any) -> Any:
        """DeepSpeed converts the weights to half precision, but leaves inputs to its caller."""
        if self._dtype and isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.to(self._dtype)
        return value

    def backward(self, loss: torch.Tensor) -> torch.Tensor:
        if not self._scales_loss:
            return self._real.backward(loss)
        self._real.backward(loss.float() * _scaler(self._real).cur_scale)
        return loss / self.gradient_accumulation_steps()

    def _step(self) -> None:
        scale, lowest = self._loss_scale(), self._config.values.get("fp16.min_loss_scale", 1)
        self._real.step()
        if self.is_gradient_accumulation_boundary():
            at_lowest = scale is not None and scale["scale"] == lowest and scale["hysteresis"] <= 1
            self._count_update(self._real.skipped_steps > self._skipped, at_lowest)

    def _read(self) -> tuple[Weights, Moments]:
        real = self._real
        utils = importlib.import_module("deepspeed.utils")
        state, stage = _stepping(real).state, real.zero_optimization_stage()
        masters, entries = {}, {}
        if stage == 0:
            masters = _masters(real)
            entries = {p: dict(state.get(master, {})) for p, master in masters.items()}
        else:
            _link(real)
            sample = state.get(_flat_shards(real)[0], {})
            for p in real.module.parameters():
                if p.requires_grad:
                    masters[p] = utils.safe_get_full_fp32_param(p)
                    entries[p] = {
                        key: value if key == "step" else utils.safe_get_full_optimizer_state(p, key)
                        for key, value in sample.items()
                        if value is not None
                    }
        weights = {}
        with _gathered(real, [p for p in real.module.parameters() if p not in masters]):
            for name, tensor in own_part(real.module, keep_vars=True).items():
                value = masters.get(tensor, tensor).detach().clone()
                half = value.dtype in (torch.float16, torch.bfloat16)
                weights[common_name(real.module, name)] = value.float() if half else value
        moments = {name: entries[p] for name, p in _named(real).items() if entries.get(p)}
        return weights, moments

    @torch.no_grad()
    def _write(self, weights: Weights, moments: Moments) -> None:
        real = self._real
        real.global_steps, real.micro_steps = self.global_steps, self.micro_steps
        real.skipped_steps = self._skipped
        real.global_samples = self.global_steps * self.train_batch_size()
        optimizer, stage = _stepping(real), real.zero_optimization_stage()
        with _gathered(real, list(real.module.parameters())):
            for name, tensor in own_part(real.module, keep_vars=True).items():
                tensor.data.copy_(weights[common_name(real.module, name)])
        optimizer.state.clear()
        group = optimizer.param_groups[0]
        if stage == 0:
            masters = _masters(real)
            for name, p in _named(real).items():
                if p in masters:
                    masters[p].copy_(weights[name])
                    optimizer.state[masters[p]] = place_state(
                        moments.get(name, {}),
                        p,
                        group,
                        lambda value, p: value.to(p.device, copy=True),
                    )
            return

        sample = next(iter(moments.values()), {})
        for shard in _flat_shards(real):
            step = {key: value for key, value in sample.items() if key == "step"}
            optimizer.state[shard] = place_state(step, shard, group, torch.Tensor.to) | {
                key: torch.zeros_like(shard) for key in sample if key != "step"
            }
        _link(real)
        for name, p in _named(real).items():
            if p.requires_grad:
                _set_shard(real, p, weights[name], None)
                for key, value in moments.get(name, {}).items():
                    if key != "step":
                        _set_shard(real, p, value, key)

    def _loss_scale(self) -> dict[str, float] | None:
        if self._config.precision != "fp16" or self._config.values.get("fp16.loss_scale"):
            return None
        scaler = _scaler(self._real)
        return {
            "scale": float(scaler.cur_scale),
            "clean_steps": scaler.cur_iter - scaler.last_overflow_iter - 1,
            "hysteresis": scaler.cur_hysteresis,
        }

    def _set_loss_scale(self, state: dict[str, float]) -> None:
        scaler = _scaler(self._real)
        scaler.cur_scale, scaler.cur_hysteresis = state["scale"], state["hysteresis"]
        scaler.cur_iter, scaler.last_overflow_iter = state["clean_steps"], -1

    def _seek_schedule(self, updates: int) -> None:
        if self._config.passes_on("scheduler"):  # PyTorch's find each rate from the one before.
            optimizer = self.lr_scheduler.optimizer
            for group in optimizer.param_groups:
                group["lr"] = group["initial_lr"]
            params = self._config.section("scheduler.params")
            vars(self.lr_scheduler).update(vars(type(self.lr_scheduler)(optimizer, **params)))
            with warnings.catch_warnings(action="ignore"):  # of steps without the optimizer's
                for _ in range(updates):
                    self.lr_scheduler.step()
            return
        self.lr_scheduler.step(updates - 1)
        if updates == 0 and getattr(cycle := self.lr_scheduler, "cycle_momentum", False):
            for group, betas in zip(cycle.optimizer.param_groups, cycle.min_moms, strict=True):
                group["betas"] = betas  # as OneCycle sets them when it is made


def library_config(config: Config, device: torch.device, own_optimizer: bool) -> dict[str, Any]:
    """The checked config in DeepSpeed's nested form, with an optimizer that needs no compiler."""
    result: dict[str, Any] = {"zero_allow_untested_optimizer": True}
    if config.stage in (1, 2):
        result["zero_optimization"] = dict(_EXAMPLES_BUCKETS)
    for name, value in config.values.items():
        if KEYS[name].has_effect("deepspeed") and not name.startswith("optimizer."):
            *sections, short = name.split(".")
            target = result
            for section in sections:
                target = target.setdefault(section, {})
            target[short] = value
    if "scheduler" in result:
        result["scheduler"].setdefault("params", {})
    if own_optimizer:
        result["zero_force_ds_cpu_optimizer"] = False
    elif config.passes_on("optimizer"):
        options = config.section("optimizer.params")
        result["optimizer"] = {"type": config.values["optimizer.type"], "params": options}
        result["zero_force_ds_cpu_optimizer"] = False
    else:
        kind, options = optimizer_class(config, device)
        if kind is not torch.optim.SGD:
            options |= {"torch_adam": True, "adam_w_mode": kind is torch.optim.AdamW}
        result["optimizer"] = {"type": config.values["optimizer.type"], "params": options}
    return result


def _stepping(real: Any) -> Any:
    """PyTorch's optimizer. ZeRO replaces an Adagrad, and leaves ``basic_optimizer`` behind."""
    return real.optimizer.optimizer if real.zero_optimization_stage() else real.basic_optimizer


def _scaler(real: Any) -> Any:
    sharded = real.zero_optimization_stage() > 0
    return real.optimizer.loss_scaler if sharded else real.optimizer.loss_scale_config


def _named(real: Any) -> dict[str, torch.Tensor]:
    return {common_name(real.module, name): p for name, p in real.module.named_parameters()}


def _gathered(real: Any, parameters: list[torch.Tensor]) -> Any:
    zero = importlib.import_module("deepspeed").zero
    enabled = real.zero_optimization_stage() == 3 and bool(parameters)
    return zero.GatheredParameters(parameters, modifier_rank=0, enabled=enabled)


def _masters(real: Any) -> dict[torch.Tensor, torch.Tensor]:
    """At stage 0: from each trained parameter to the float32 tensor that the optimizer updates."""
    if real.optimizer is real.basic_optimizer:
        return {p: p for group in real.optimizer.param_groups for p in group["params"]}
    halves, floats = real.optimizer.fp16_groups, real.optimizer.fp32_groups
    return {
        p: master
        for groups in zip(halves, floats, strict=True)
        for p, master in zip(*groups, strict=True)
    }


def _flat_shards(real: Any) -> list[torch.Tensor]:
    if real.zero_optimization_stage() == 3:
        return real.optimizer.fp32_partitioned_groups_flat
    return real.optimizer.single_partition_of_fp32_groups


def _link(real: Any) -> None:
    """Point parameters at their optimizer state. DeepSpeed does it once, too early for experts."""
    if real.zero_optimization_stage() < 3:
        real.optimizer._hp_optimizer_states_linked = False
        real.optimizer._lazy_init_hp_params_optimizer_state()


def _set_shard(real: Any, parameter: Any, whole: torch.Tensor, key: str | None) -> None:
    if real.zero_optimization_stage() < 3:
        parameter.set_full_hp_param(whole, key)
        return
    shard, _ = real.optimizer._get_fp32_opt_state_partition(parameter, False, key)
    ranks = dist.get_world_size()
    padded = F.pad(whole.flatten(), (0, shard.numel() * ranks - whole.numel()))
    shard.data.copy_(padded.view(ranks, -1)[dist.get_rank()])


def require_deepspeed() -> None:
    """Raise if DeepSpeed is missing, without the seconds that importing it takes."""
    if importlib.util.find_spec("deepspeed") is None:
        raise ConfigError(
            "the deepspeed engine needs DeepSpeed, which is not installed: run "
            '`pip install ".[deepspeed]"` in everyrank\'s folder, or use the torch engine'
        )


def load_deepspeed(device: torch.device) -> Any:
    """Import DeepSpeed so that it compiles nothing and prints only errors."""
    require_deepspeed()
    # Left to itself it takes any accelerator it finds, even if the ranks run on the CPU.
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    if device.index is not None:  # It takes this for the index, which ranks may share.
        os.environ["LOCAL_RANK"] = str(device.index)
    with _quietly():
        deepspeed = importlib.import_module("deepspeed")
        importlib.import_module("deepspeed.moe.layer")
    accelerator = deepspeed.get_accelerator()
    if accelerator.device_name() != device.type:
        raise ConfigError(
            f"DeepSpeed has chosen {accelerator.device_name()}, but this rank runs on "
            f"{device.type}: set DS_ACCELERATOR={device.type}"
        )
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # It calls collectives by names that PyTorch has deprecated, which a user can't change.
    warnings.filterwarnings("ignore", r".*(all_gather_into|reduce_scatter)_tensor.* is deprecated")
    # Its shared-memory all-reduce for CPUs is C++ that it would build on first use.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if device.type == "cpu":
        # It asks for float16 instructions, but PyTorch has slower kernels for every CPU.
        accelerator.is_fp16_supported = lambda: True
    if dist.group.WORLD not in _known_worlds:
        _known_worlds.add(dist.group.WORLD)
        _forget_groups(deepspeed)
    return deepspeed


def _forget_groups(deepspeed: Any) -> None:
    """DeepSpeed keeps its groups for good, but under torchrun each ``launch`` makes a new world."""
    groups = deepspeed.utils.groups
    deepspeed.comm.comm.cdb = groups._WORLD_GROUP = None
    for name, value in vars(groups).items():
        if name.startswith("_EXPERT_") and isinstance(value, dict):
            value.clear()


@contextmanager
def _quietly() -> Iterator[None]:
    """Drop what DeepSpeed prints, and the deprecations that it meets, while it starts."""
    dropped = io.StringIO()
    with warnings.catch_warnings(), redirect_stdout(dropped):
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("ignore", FutureWarning)
        yield
    # A logger made meanwhile would go on writing its errors there.
    for handler in logging.getLogger("DeepSpeed").handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream is dropped:
            handler.setStream(sys.stderr)
