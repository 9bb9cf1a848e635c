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
    needs_deepspeed: bool = False  # the torch engine refuses it, as below
    refused: str | None = None  # refused unless switched off, or at its default if it has one
    default: Any = None

    def has_effect(self, engine: str) -> bool:
        if self.refused or (self.needs_deepspeed and engine != "deepspeed"):
            return False
        return not self.no_effect or (self.deepspeed_only and engine == "deepspeed")


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < 2**63 and math.isfinite(value)


def _is_whole(value: Any) -> bool:
    return _is_number(value) and value == int(value)


def _one_of(*choices: str, why: str = "") -> Kind:
    # DeepSpeed ignores case in the names of its own optimizers.
    spelling = {choice.lower(): choice for choice in choices}
    return Kind(
        "one of " + ", ".join(f'"{choice}"' for choice in choices) + (why and f" ({why})"),
        lambda value: isinstance(value, str) and value.lower() in spelling,
        lambda value: spelling[value.lower()],
    )


FLAG = Kind("true or false", lambda value: isinstance(value, bool))
NUMBER = Kind("a number that is 0 or more", _is_number, float)
WHOLE = Kind("a whole number that is 0 or more", _is_whole, int)
COUNT = Kind("a whole number that is 1 or more", lambda v: _is_whole(v) and v >= 1, int)
PERIOD = Kind(
    COUNT.expected,
    lambda v: COUNT.accepts(v) or v in (math.inf, "inf", "Infinity"),  # as Accelerate writes it
    lambda v: int(min(float(v), 2**62)),
)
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
STEPS = Kind("a list of steps", lambda v: isinstance(v, list) and all(map(_is_whole, v)))
ANY = Kind("anything", lambda value: True)

_ADAM = ("lr", "betas", "eps", "weight_decay", "adam_w_mode", "torch_adam")
_RISE = ("warmup_num_steps", "warmup_type")
_WARMUP = ("warmup_min_lr", "warmup_max_lr", *_RISE)
_RANGE_TEST = {
    "lr_range_test_min_lr": NUMBER,
    "lr_range_test_step_size": COUNT,
    "lr_range_test_step_rate": NUMBER,
    "lr_range_test_staircase": FLAG,
}
_CYCLE = {
    **dict.fromkeys(("cycle_min_lr", "cycle_max_lr", "cycle_min_mom", "cycle_max_mom"), NUMBER),
    **dict.fromkeys(("decay_lr_rate", "decay_mom_rate"), NUMBER),
    **dict.fromkeys(("cycle_first_stair_count", "cycle_second_stair_count"), WHOLE),
    **dict.fromkeys(("cycle_second_step_size", "decay_step_size"), WHOLE),
    "cycle_first_step_size": COUNT,
    "cycle_momentum": FLAG,
}
OPTIMIZER_PARAMS = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "SGD": ("lr", "momentum", "nesterov", "weight_decay"),
}
SCHEDULER_PARAMS = {
    "WarmupLR": _WARMUP,
    "WarmupDecayLR": (*_WARMUP, "total_num_steps"),
    "WarmupCosineLR": (*_RISE, "total_num_steps", "warmup_min_ratio", "cos_min_ratio"),
    "OneCycle": tuple(_CYCLE),
    "LRRangeTest": tuple(_RANGE_TEST),
}
# DeepSpeed takes these from PyTorch by name. Only its engine has them.
PASSED_ON = {
    "optimizer": {
        "Adadelta": ("lr", "eps", "weight_decay", "rho"),
        "Adagrad": ("lr", "eps", "weight_decay", "lr_decay"),
        "Adamax": ("lr", "eps", "weight_decay", "betas"),
        "RAdam": ("lr", "eps", "weight_decay", "betas", "decoupled_weight_decay"),
        "RMSprop": ("lr", "eps", "weight_decay", "alpha", "momentum", "centered"),
    },
    "scheduler": {
        "ConstantLR": ("factor", "total_iters"),
        "CosineAnnealingLR": ("T_max", "eta_min"),
        "CosineAnnealingWarmRestarts": ("T_0", "T_mult", "eta_min"),
        "ExponentialLR": ("gamma",),
        "LinearLR": ("start_factor", "end_factor", "total_iters"),
        "MultiStepLR": ("milestones", "gamma"),
        "PolynomialLR": ("total_iters", "power"),
        "StepLR": ("step_size", "gamma"),
    },
}
OPTIMIZERS = OPTIMIZER_PARAMS | PASSED_ON["optimizer"]
SCHEDULERS = SCHEDULER_PARAMS | PASSED_ON["scheduler"]
REQUIRED = {
    "CosineAnnealingLR": ("T_max",),
    "CosineAnnealingWarmRestarts": ("T_0",),
    "ExponentialLR": ("gamma",),
    "MultiStepLR": ("milestones",),
    "StepLR": ("step_size",),
    "WarmupDecayLR": ("total_num_steps",),
    "WarmupCosineLR": ("total_num_steps",),
    "OneCycle": ("cycle_min_lr", "cycle_max_lr"),
}

_BUFFERS = "PyTorch decides when, and in what pieces, to communicate"
_ON_DEVICE = "parameters and optimizer state stay on the training device"
_AVERAGED = "PyTorch decides how gradients are averaged"
_CAST = "both engines cast the inputs, and update float32 weights"
_NO_LOGS = "neither engine writes timings or logs of its own"
_ONE_OPTIMIZER = "both engines use PyTorch's optimizers"
_EXPORT = "the whole model is always saved"
_OWN_FILES = "both engines write checkpoints in everyrank's own format"
_UNUSED = "it sets up a part of DeepSpeed that neither engine calls"
_RESUMES = "DeepSpeed would compile Lamb and Lion, and the trainer can't checkpoint others"


def _tuning(kind: Kind, why: str = _BUFFERS) -> Key:
    return Key(kind, no_effect=why, deepspeed_only=True)


def _each(names: str, key: Key, prefix: str = "") -> dict[str, Key]:
    return {prefix + name: key for name in names.split()}


def _passed_on(section: str, **kinds: Kind) -> dict[str, Key]:
    return {f"{section}.params.{n}": Key(kind, needs_deepspeed=True) for n, kind in kinds.items()}


def _refused(names: str, why: str, default: Any = None) -> dict[str, Key]:
    return _each(names, Key(ANY, refused=f"{why}, so delete it", default=default))


_ZERO = "zero_optimization."
_STAGE3_SIZES = (
    "prefetch_bucket_size param_persistence_threshold model_persistence_threshold "
    "max_live_parameters max_reuse_distance module_granularity_threshold"
)
KEYS: dict[str, Key] = {
    "train_batch_size": Key(COUNT),
    "train_micro_batch_size_per_gpu": Key(COUNT),
    "gradient_accumulation_steps": Key(COUNT),
    "gradient_clipping": Key(NUMBER, auto=1.0),
    "steps_per_print": Key(PERIOD),
    "dataloader_drop_last": Key(FLAG),
    "optimizer.type": Key(_one_of(*OPTIMIZERS, why=_RESUMES)),
    "optimizer.params.lr": Key(NUMBER, auto=1e-3),
    "optimizer.params.betas": Key(BETAS, auto=(0.8, 0.999)),
    "optimizer.params.eps": Key(NUMBER, auto=1e-8),
    "optimizer.params.weight_decay": Key(NUMBER, auto=3e-7),
    "optimizer.params.adam_w_mode": Key(FLAG, auto=True),
    "optimizer.params.torch_adam": Key(FLAG, auto=False),
    "optimizer.params.momentum": Key(NUMBER, auto=0.0),
    "optimizer.params.nesterov": Key(FLAG, auto=False),
    "optimizer.params.max_grad_norm": Key(ANY, refused='use "gradient_clipping" at the top level'),
    "scheduler.type": Key(_one_of(*SCHEDULERS, why="the trainer can't resume others")),
    "scheduler.params.warmup_min_lr": Key(NUMBER, auto=0.0),
    "scheduler.params.warmup_max_lr": Key(NUMBER),
    "scheduler.params.warmup_num_steps": Key(COUNT, auto=1000),
    "scheduler.params.warmup_type": Key(_one_of("log", "linear"), auto="log"),
    "scheduler.params.total_num_steps": Key(COUNT),
    **_each("warmup_min_ratio cos_min_ratio", Key(NUMBER), "scheduler.params."),
    **{f"scheduler.params.{name}": Key(kind) for name, kind in (_CYCLE | _RANGE_TEST).items()},
    **_passed_on("optimizer", alpha=NUMBER, lr_decay=NUMBER, rho=NUMBER),
    **_passed_on("optimizer", centered=FLAG, decoupled_weight_decay=FLAG),
    **_passed_on("scheduler", T_0=COUNT, T_max=COUNT, T_mult=COUNT, milestones=STEPS),
    **_passed_on("scheduler", step_size=COUNT, total_iters=COUNT, eta_min=NUMBER, gamma=NUMBER),
    **_passed_on("scheduler", factor=NUMBER, start_factor=NUMBER, end_factor=NUMBER, power=NUMBER),
    "bf16.enabled": Key(FLAG, auto=False),
    "fp16.enabled": Key(FLAG, auto=False),
    "fp16.loss_scale": Key(NUMBER, auto=0.0),
    "fp16.initial_scale_power": Key(POWER, auto=16),
    "fp16.loss_scale_window": Key(COUNT, auto=1000),
    "fp16.hysteresis": Key(COUNT, auto=2),
    "fp16.consecutive_hysteresis": Key(FLAG, auto=False),
    "fp16.min_loss_scale": Key(COUNT, auto=1),
    **_each("auto_cast fp16_master_weights_and_grads", Key(FLAG, no_effect=_CAST), "fp16."),
    **_each(
        "bf16.bf16_master_weights_and_grads bf16.bf16_optimizer_states data_types",
        Key(ANY, no_effect=_CAST),
    ),
    _ZERO + "stage": Key(STAGE, auto=0),
    _ZERO + "reduce_bucket_size": _tuning(COUNT),
    **_each(f"allgather_bucket_size sub_group_size {_STAGE3_SIZES}", _tuning(WHOLE), _ZERO),
    _ZERO + "zero_hpz_partition_size": _tuning(WHOLE),
    _ZERO + "leaf_module": _tuning(ANY),
    **_each(_STAGE3_SIZES, _tuning(WHOLE), _ZERO + "stage3_"),
    **_each(
        "allgather_partitions reduce_scatter overlap_comm contiguous_gradients "
        "round_robin_gradients use_multi_rank_bucket_allreduce parameter_alignment "
        "use_all_reduce_for_fetch_params stage3_use_all_reduce_for_fetch_params "
        "allgather_sequential stage3_allgather_sequential memory_efficient_linear",
        _tuning(FLAG),
        _ZERO,
    ),
    **_each("offload_optimizer offload_param", _tuning(OFFLOAD, _ON_DEVICE), _ZERO),
    **_each(
        "cpu_offload cpu_offload_param cpu_offload_use_pin_memory "
        "retain_gpu_grad_partition_until_step",
        _tuning(FLAG, _ON_DEVICE),
        _ZERO,
    ),
    "prescale_gradients": _tuning(FLAG, _AVERAGED),
    "gradient_predivide_factor": _tuning(NUMBER, _AVERAGED),
    "communication_data_type": _tuning(ANY, _AVERAGED),
    **_each(
        "bf16.immediate_grad_update bf16.check_grad_overflow "
        f"{_ZERO}compute_grad_norm {_ZERO}ignore_unused_parameters",
        _tuning(FLAG, _AVERAGED),
    ),
    "gradient_allreduce_op": Key(_one_of("mean", "sum"), needs_deepspeed=True, default="mean"),
    **_each("deterministic_mode torch_autocast", Key(ANY, needs_deepspeed=True)),
    **_each(
        "gather_16bit_weights_on_model_save stage3_gather_16bit_weights_on_model_save "
        "stage3_gather_fp16_weights_on_model_save",
        Key(FLAG, no_effect=_EXPORT),
        _ZERO,
    ),
    **_each("wall_clock_breakdown memory_breakdown dump_state", Key(FLAG, no_effect=_NO_LOGS)),
    **_each(
        "tensorboard wandb comet csv_monitor flops_profiler comms_logger log_level timers "
        f"{_ZERO}log_trace_cache_warnings {_ZERO}enable_sanity_checks",
        Key(ANY, no_effect=_NO_LOGS),
    ),
    **_each(
        "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer",
        Key(FLAG, no_effect=_ONE_OPTIMIZER),
    ),
    **_each(
        "optimizer.legacy_fusion optimizer.params.fused optimizer.params.foreach "
        "optimizer.params.set_grad_none optimizer.params.fp32_optimizer_states",
        Key(FLAG, no_effect=_ONE_OPTIMIZER),
    ),
    **_each(
        f"checkpoint datastates {_ZERO}elastic_checkpoint {_ZERO}load_from_fp32_weights "
        f"{_ZERO}pipeline_loading_checkpoint",
        Key(ANY, no_effect=_OWN_FILES),
    ),
    **_each(
        "activation_checkpointing aio pipeline disable_allgather disable_python_gc "
        "seq_parallel_communication_data_type vocabulary_size weight_quantization "
        f"{_ZERO}legacy_stage1 {_ZERO}override_module_apply "
        f"{_ZERO}save_muon_momentum_buffer_in_memory",
        Key(ANY, no_effect=_UNUSED),
    ),
    **_refused(
        "amp compression_training curriculum_learning eigenvalue elasticity graph_harvesting "
        "nebula progressive_layer_drop quantize_training sparse_attention sparse_gradients "
        f"{_ZERO}mics_shard_size {_ZERO}mics_hierarchical_params_gather {_ZERO}zeropp_loco_param",
        "DeepSpeed itself has removed it",
    ),
    **_refused(
        f"compile {_ZERO}zenflow {_ZERO}reflow {_ZERO}zero_quantized_weights "
        f"{_ZERO}zero_quantized_gradients {_ZERO}zero_quantized_nontrainable_weights",
        "it needs kernels that DeepSpeed would have to compile",
    ),
    **_refused(
        "expert_parallel hybrid_engine quantization tensor_parallel "
        "use_data_before_expert_parallelism",
        "it rearranges the model, which the checkpoints can't follow",
    ),
    **_refused("sequence_parallel_size", "every rank works on samples of its own", default=1),
    **_refused("autotuning", "it ends the run after a few steps, for DeepSpeed's launcher"),
    **_refused("data_efficiency", "the trainer chooses the samples and their order itself"),
    **_refused("optimizer.params.amsgrad", "DeepSpeed's own Adam lacks it"),
    **_refused("optimizer.params.bias_correction", "PyTorch's Adam always corrects", default=True),
    **_refused("managed_gradient_accumulation", "the engine counts the steps", default=True),
    **_refused("scheduler.params.last_batch_iteration", "the engine counts the steps", default=-1),
}

# Old spellings that DeepSpeed still reads, and their successors.
RENAMED = {
    _ZERO + "cpu_offload": _ZERO + "offload_optimizer",
    _ZERO + "cpu_offload_param": _ZERO + "offload_param",
}
# DeepSpeed ignores a key that it doesn't know in these. In the others, it fails.
OPEN_SECTIONS = ("", "optimizer", "scheduler")
SECTIONS = {name.rsplit(".", depth)[0] for name in KEYS for depth in range(1, name.count(".") + 1)}
