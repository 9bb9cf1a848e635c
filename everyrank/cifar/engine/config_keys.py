"""Every key of a DeepSpeed config that the engines know, and what they do about each.

A key is honoured, without effect (for a stated reason), or refused. The meanings are those of
DeepSpeed 0.20.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Kind:
    """The values that a key takes."""

    expected: str
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value


@dataclass(frozen=True)
class Key:
    kind: Kind
    auto: Any = None  # what "auto" stands for; None if it is derived or left to its default
    no_effect: str | None = None
    deepspeed_only: bool = False  # no_effect holds for the torch engine alone
    refused: str | None = None  # refused unless switched off, or at its default if it has one
    default: Any = None

    def has_effect(self, engine: str) -> bool:
        if self.refused:
            return False
        return not self.no_effect or (self.deepspeed_only and engine == "deepspeed")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**63 and math.isfinite(value)


def _is_whole(value: Any) -> bool:
    return _is_number(value) and value == int(value)


def _one_of(*choices: str) -> Kind:
    # DeepSpeed ignores case in the names of its own optimizers.
    spelling = {choice.lower(): choice for choice in choices}
    return Kind(
        "one of " + ", ".join(f'"{choice}"' for choice in choices),
        lambda value: isinstance(value, str) and value.lower() in spelling,
        lambda value: spelling[value.lower()],
    )


FLAG = Kind("true or false", lambda value: isinstance(value, bool))
NUMBER = Kind("a number that is 0 or more", _is_number, float)
WHOLE = Kind("a whole number that is 0 or more", _is_whole, int)
COUNT = Kind("a whole number that is 1 or more", lambda v: _is_whole(v) and v >= 1, int)
STAGE = Kind("0, 1, 2 or 3", lambda v: _is_whole(v) and v <= 3, int)
POWER = Kind("a whole number from 0 to 127", lambda v: _is_whole(v) and v <= 127, int)
BETAS = Kind(
    "a list of two numbers from 0 up to, but not including, 1",
    lambda v: (
        isinstance(v, list | tuple) and len(v) == 2 and all(_is_number(b) and b < 1 for b in v)
    ),
    lambda v: tuple(float(beta) for beta in v),
)
OFFLOAD = Kind(
    'an object whose "device" is "cpu" or "none" ("nvme" needs a compiler)',
    lambda v: isinstance(v, dict) and v.get("device", "none") in ("cpu", "none"),
)
ANY = Kind("anything", lambda value: True)

_ADAM = ("lr", "betas", "eps", "weight_decay", "adam_w_mode", "torch_adam")
_WARMUP = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "warmup_type")
OPTIMIZER_PARAMS = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "SGD": ("lr", "momentum", "nesterov", "weight_decay"),
}
SCHEDULER_PARAMS = {"WarmupLR": _WARMUP, "WarmupDecayLR": (*_WARMUP, "total_num_steps")}

_BUFFERS = "PyTorch decides when, and in what pieces, to communicate"
_ON_DEVICE = "parameters and optimizer state stay on the training device"
_AVERAGED = "PyTorch decides how gradients are averaged"
_CAST = "both engines cast the inputs, and update float32 weights"
_NO_LOGS = "neither engine writes timings or logs of its own"
_ONE_OPTIMIZER = "both engines use PyTorch's optimizers"
_EXPORT = "checkpoints always hold whole float32 weights"
_ABSENT = "neither engine takes it here, so delete it"


def _tuning(kind: Kind, why: str = _BUFFERS) -> Key:
    return Key(kind, no_effect=why, deepspeed_only=True)


def _each(names: str, key: Key, prefix: str = "") -> dict[str, Key]:
    return {prefix + name: key for name in names.split()}


_ZERO = "zero_optimization."
_STAGE3_SIZES = (
    "prefetch_bucket_size param_persistence_threshold model_persistence_threshold "
    "max_live_parameters max_reuse_distance"
)
KEYS: dict[str, Key] = {
    "train_batch_size": Key(COUNT),
    "train_micro_batch_size_per_gpu": Key(COUNT),
    "gradient_accumulation_steps": Key(COUNT),
    "gradient_clipping": Key(NUMBER, auto=1.0),
    "steps_per_print": Key(COUNT),
    "optimizer.type": Key(_one_of(*OPTIMIZER_PARAMS)),
    "optimizer.params.lr": Key(NUMBER, auto=1e-3),
    "optimizer.params.betas": Key(BETAS, auto=(0.8, 0.999)),
    "optimizer.params.eps": Key(NUMBER, auto=1e-8),
    "optimizer.params.weight_decay": Key(NUMBER, auto=3e-7),
    "optimizer.params.adam_w_mode": Key(FLAG, auto=True),
    "optimizer.params.torch_adam": Key(FLAG, auto=False),
    "optimizer.params.momentum": Key(NUMBER, auto=0.0),
    "optimizer.params.nesterov": Key(FLAG, auto=False),
    "optimizer.params.max_grad_norm": Key(ANY, refused='use "gradient_clipping" at the top level'),
    "scheduler.type": Key(_one_of(*SCHEDULER_PARAMS)),
    "scheduler.params.warmup_min_lr": Key(NUMBER, auto=0.0),
    "scheduler.params.warmup_max_lr": Key(NUMBER),
    "scheduler.params.warmup_num_steps": Key(COUNT, auto=1000),
    "scheduler.params.warmup_type": Key(_one_of("log", "linear"), auto="log"),
    "scheduler.params.total_num_steps": Key(COUNT),
    "bf16.enabled": Key(FLAG, auto=False),
    "fp16.enabled": Key(FLAG, auto=False),
    "fp16.loss_scale": Key(NUMBER, auto=0.0),
    "fp16.initial_scale_power": Key(POWER, auto=16),
    "fp16.loss_scale_window": Key(COUNT, auto=1000),
    "fp16.hysteresis": Key(COUNT, auto=2),
    "fp16.consecutive_hysteresis": Key(FLAG, auto=False),
    "fp16.min_loss_scale": Key(COUNT, auto=1),
    **_each("auto_cast fp16_master_weights_and_grads", Key(FLAG, no_effect=_CAST), "fp16."),
    _ZERO + "stage": Key(STAGE, auto=0),
    _ZERO + "reduce_bucket_size": _tuning(COUNT),
    **_each(f"allgather_bucket_size sub_group_size {_STAGE3_SIZES}", _tuning(WHOLE), _ZERO),
    **_each(_STAGE3_SIZES, _tuning(WHOLE), _ZERO + "stage3_"),
    **_each(
        "allgather_partitions reduce_scatter overlap_comm contiguous_gradients "
        "round_robin_gradients use_multi_rank_bucket_allreduce",
        _tuning(FLAG),
        _ZERO,
    ),
    **_each("offload_optimizer offload_param", _tuning(OFFLOAD, _ON_DEVICE), _ZERO),
    **_each(
        "cpu_offload cpu_offload_param cpu_offload_use_pin_memory", _tuning(FLAG, _ON_DEVICE), _ZERO
    ),
    "prescale_gradients": _tuning(FLAG, _AVERAGED),
    "gradient_predivide_factor": _tuning(NUMBER, _AVERAGED),
    **_each(
        "gather_16bit_weights_on_model_save stage3_gather_16bit_weights_on_model_save "
        "stage3_gather_fp16_weights_on_model_save",
        Key(FLAG, no_effect=_EXPORT),
        _ZERO,
    ),
    **_each("wall_clock_breakdown memory_breakdown dump_state", Key(FLAG, no_effect=_NO_LOGS)),
    **_each(
        "tensorboard wandb comet csv_monitor flops_profiler comms_logger log_level",
        Key(ANY, no_effect=_NO_LOGS),
    ),
    **_each(
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer",
        Key(FLAG, no_effect=_ONE_OPTIMIZER),
    ),
    **_each(
        "amp compression_training curriculum_learning elasticity progressive_layer_drop "
        "sparse_attention sparse_gradients",
        Key(ANY, refused="DeepSpeed itself has removed it, so delete it"),
    ),
    **_each(
        "activation_checkpointing aio autotuning checkpoint communication_data_type "
        "data_efficiency data_types pipeline tensor_parallel torch_autocast",
        Key(ANY, refused=_ABSENT),
    ),
    **_each(
        "dataloader_drop_last disable_allgather expert_parallel hybrid_engine",
        Key(ANY, refused=_ABSENT),
    ),
    **_each(
        "elastic_checkpoint legacy_stage1 zero_quantized_weights zero_quantized_gradients "
        "zero_quantized_nontrainable_weights zenflow",
        Key(ANY, refused=_ABSENT),
        _ZERO,
    ),
    # These are on by default, so it is switching them off that asks for something.
    "managed_gradient_accumulation": Key(ANY, refused=_ABSENT, default=True),
    **_each(
        "compute_grad_norm ignore_unused_parameters load_from_fp32_weights memory_efficient_linear",
        Key(ANY, refused=_ABSENT, default=True),
        _ZERO,
    ),
    _ZERO + "zero_hpz_partition_size": Key(ANY, refused=_ABSENT, default=1),
    "scheduler.params.last_batch_iteration": Key(ANY, refused=_ABSENT, default=-1),
}

# Old spellings that DeepSpeed still reads, and their successors.
RENAMED = {
    _ZERO + "cpu_offload": _ZERO + "offload_optimizer",
    _ZERO + "cpu_offload_param": _ZERO + "offload_param",
}
SECTIONS = {name.rsplit(".", depth)[0] for name in KEYS for depth in range(1, name.count(".") + 1)}
