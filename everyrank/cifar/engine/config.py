"""Read a DeepSpeed config, check every key, and derive what it leaves out."""

import difflib
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import hjson

from .config_keys import (
    KEYS,
    OPEN_SECTIONS,
    OPTIMIZERS,
    PASSED_ON,
    RENAMED,
    REQUIRED,
    SCHEDULERS,
    SECTIONS,
)

ConfigSource = Mapping[str, Any] | str | os.PathLike[str]

DEFAULT_BATCH_SIZE = 16
_TOTAL = "train_batch_size"
_MICRO = "train_micro_batch_size_per_gpu"
_ACCUMULATION = "gradient_accumulation_steps"
_MAX_LR = "scheduler.params.warmup_max_lr"
_TOTAL_STEPS = "scheduler.params.total_num_steps"
_OFFLOAD, _OLD_OFFLOAD = "zero_optimization.offload_optimizer", "zero_optimization.cpu_offload"
_MAX_BYTES = 1 << 20


class ConfigError(ValueError):
    """A DeepSpeed config that cannot be followed. The message names the key and the fix."""


@dataclass(frozen=True)
class Config:
    """A checked config for one number of ranks."""

    values: dict[str, Any]  # by dotted name, such as "optimizer.params.lr"
    notes: tuple[str, ...]  # what "auto" became, and which keys are deprecated
    given: tuple[str, ...]  # the keys that the source set, in its order

    @property
    def stage(self) -> int:
        return self.values.get("zero_optimization.stage", 0)

    @property
    def precision(self) -> str:
        return next((p for p in ("bf16", "fp16") if self.values.get(f"{p}.enabled")), "fp32")

    @property
    def batch_size(self) -> int:
        return self.values[_TOTAL]

    @property
    def micro_batch_size(self) -> int:
        return self.values[_MICRO]

    @property
    def accumulation_steps(self) -> int:
        return self.values[_ACCUMULATION]

    def section(self, name: str) -> dict[str, Any]:
        prefix = name + "."
        return {k.removeprefix(prefix): v for k, v in self.values.items() if k.startswith(prefix)}

    def without_effect(self, engine: str) -> list[str]:
        """One line for each reason why some of the given keys change nothing on this engine."""
        idle: dict[str, list[str]] = defaultdict(list)
        for name in self.given:
            if not (key := KEYS[name]).has_effect(engine):
                idle[key.no_effect or "switched off, or at its default"].append(name)
        return [f"without effect ({why}): {', '.join(names)}" for why, names in idle.items()]

    def passes_on(self, section: str) -> bool:
        return self.values.get(f"{section}.type") in PASSED_ON[section]

    def check_engine(self, engine: str) -> None:
        for section in PASSED_ON:
            if engine != "deepspeed" and self.passes_on(section):
                raise ConfigError(
                    f"the torch engine lacks {self.values[f'{section}.type']}: use --engine "
                    f'deepspeed (engine="deepspeed"), or another "{section}.type"'
                )
        for name, value in self.values.items():
            if engine != "deepspeed" and KEYS[name].needs_deepspeed and _asks(name, value):
                raise ConfigError(
                    f'"{name}" changes the result, and only DeepSpeed itself has it: use '
                    '--engine deepspeed (engine="deepspeed"), or delete the key'
                )


def read_config(source: ConfigSource) -> dict[str, Any]:
    """A mapping as it is, or the contents of a JSON or Hjson file."""
    if isinstance(source, Mapping):
        return dict(source)
    try:
        with open(os.path.expanduser(source), "rb") as file:
            raw = file.read(_MAX_BYTES + 1)
        if len(raw) > _MAX_BYTES:
            raise ConfigError("it is over 1 MB, which is too large for a config")
        # Only a comment can hold text outside ASCII, so a legacy encoding does no harm.
        text = raw.decode(json.detect_encoding(raw), errors="replace")
        parsed = hjson.loads("\n".join(text.splitlines()), object_pairs_hook=_without_duplicates)
    except OSError as error:
        raise ConfigError(f"cannot read the config {source}: {error.strerror}") from None
    except (ValueError, IndexError, OverflowError, RecursionError) as error:
        raise ConfigError(f"{source} is not a valid JSON or Hjson config: {error}") from None
    if not isinstance(parsed, dict) or not parsed:
        raise ConfigError(f'{source} must hold an object, such as {{"{_TOTAL}": 16}}')
    return parsed


def resolve_config(source: ConfigSource, world_size: int, samples: int | None = None) -> Config:
    """Check ``source`` for ``world_size`` ranks. ``samples``, in the whole run, fills "auto"."""
    values: dict[str, Any] = {}
    automatic: list[str] = []
    notes: list[str] = []
    given: list[str] = []
    for name, value in _flatten(read_config(source)):
        if (key := KEYS.get(name)) is None:
            notes.append(f'"{name}" is ignored, as DeepSpeed 0.20 ignores it')
            continue
        if value is None:
            notes.append(f'"{name}" is null, so it keeps its default')
            continue
        given.append(name)
        if key.refused:
            if _asks(name, value):
                raise ConfigError(f'"{name}" is not supported: {key.refused}')
            continue
        if key.no_effect and name.startswith("optimizer."):
            continue  # or it would be passed to PyTorch's optimizer
        if value == "auto":
            if not key.no_effect:
                automatic.append(name)
            if key.auto is not None:
                values[name] = key.auto
        elif key.kind.accepts(value):
            values[name] = key.kind.convert(value)
        else:
            shown = json.dumps(value, default=repr)
            raise ConfigError(f'"{name}" must be {key.kind.expected}, not {shown}')

    for old, new in RENAMED.items():
        if old in values:
            if new in values:
                raise ConfigError(f'"{old}" is the old name of "{new}": keep only the new one')
            notes.append(f'"{old}" is deprecated: its successor is "{new}"')
    if values.get("fp16.enabled") and values.get("bf16.enabled"):
        raise ConfigError('"fp16" and "bf16" are both enabled: choose one')

    _derive_batch_sizes(values, world_size, automatic)
    if _MAX_LR in automatic:
        values[_MAX_LR] = values.get("optimizer.params.lr", 1e-3)
    if _TOTAL_STEPS in automatic and samples is not None:
        values[_TOTAL_STEPS] = max(1, samples // values[_TOTAL])
    _check_params(values, "optimizer", OPTIMIZERS)
    _check_params(values, "scheduler", SCHEDULERS)
    for param in REQUIRED.get(kind := values.get("scheduler.type", ""), ()):
        if f"scheduler.params.{param}" not in values:
            raise ConfigError(f'{kind} needs a number in "scheduler.params.{param}"')
    if values.get("optimizer.params.nesterov") and not values.get("optimizer.params.momentum"):
        raise ConfigError('"optimizer.params.nesterov" needs a "momentum" above 0')
    offloads = values.get(_OFFLOAD, {}).get("device") == "cpu" or values.get(_OLD_OFFLOAD)
    if offloads and values.get("optimizer.type") == "Adagrad":
        raise ConfigError(f'DeepSpeed would compile an offloaded Adagrad: delete "{_OFFLOAD}"')
    values.setdefault("gradient_clipping", 1.0)  # DeepSpeed clips unless told not to

    if automatic:
        chosen = ", ".join(f"{name} = {json.dumps(values.get(name))}" for name in automatic)
        notes.append(f'"auto" became: {chosen}')
    return Config(values, tuple(notes), tuple(given))


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for name, value in pairs:
        if name in result:
            raise ConfigError(f'"{name}" is given twice')
        result[name] = value
    return result


def _flatten(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for short, value in section.items():
        name = f"{prefix}{short}"
        if name == "bfloat16" and "bf16" not in section:
            name = "bf16"
        if name == "zero_optimization" and isinstance(value, bool):  # DeepSpeed's oldest form
            value = {"stage": int(value)}
        if "." in str(short) and (name in KEYS or name in SECTIONS):
            raise ConfigError(f'"{name}" must be written as nested objects, without the dots')
        if name in KEYS:
            yield name, value
        elif name not in SECTIONS:
            _refuse_unless_ignored(prefix.rstrip("."), str(short))
            yield name, value
        elif isinstance(value, Mapping):
            yield from _flatten(value, name + ".")
        elif value is not None:
            raise ConfigError(f'"{name}" must be an object in braces, not {value!r}')


def _refuse_unless_ignored(section: str, short: str) -> None:
    """DeepSpeed would ignore a misspelt key too, and train with a default that nobody meant."""
    known, name = sorted({*KEYS, *SECTIONS}), f"{section}.{short}".removeprefix(".")
    siblings = {k.rpartition(".")[2]: k for k in known if k.rpartition(".")[0] == section}
    elsewhere = [k for k in known if k.rpartition(".")[2] == short]
    close = [siblings[k] for k in difflib.get_close_matches(short.lower(), siblings, cutoff=0.8)]
    if matches := (elsewhere if len(elsewhere) == 1 else []) + close:
        raise ConfigError(f'unknown key "{name}": did you mean "{matches[0]}"?')
    if section not in OPEN_SECTIONS:
        raise ConfigError(f'unknown key "{name}": neither engine takes it there, so delete it')


def _asks(name: str, value: Any) -> bool:
    """Whether a key is switched on, or away from its default."""
    if (default := KEYS[name].default) is not None:
        return bool(value != default)
    return bool(value.get("enabled", value) if isinstance(value, Mapping) else value)


def _check_params(values: dict[str, Any], name: str, takes: Mapping[str, tuple[str, ...]]) -> None:
    kind = values.get(f"{name}.type")
    for param in (k.rpartition(".")[2] for k in values if k.startswith(f"{name}.params.")):
        if kind is None:
            raise ConfigError(f'"{name}" needs a "type": one of {", ".join(takes)}')
        if param not in takes[kind]:
            raise ConfigError(f'{kind} takes {", ".join(takes[kind])}, but not "{param}"')


def _derive_batch_sizes(values: dict[str, Any], ranks: int, automatic: list[str]) -> None:
    """Complete ``total = micro * accumulation * ranks`` from whichever are given."""
    total, micro, steps = (values.get(name, 0) for name in (_TOTAL, _MICRO, _ACCUMULATION))
    if not total and not micro:
        if _TOTAL not in automatic and _MICRO not in automatic:
            raise ConfigError(f'the config needs "{_TOTAL}" or "{_MICRO}"')
        micro = max(1, DEFAULT_BATCH_SIZE // (ranks * (steps or 1)))

    if not total:
        steps = steps or 1
        total = micro * steps * ranks
    elif micro and steps:
        if total != (product := micro * steps * ranks):
            fix = f'set "{_TOTAL}" to {product}'
            if total % (micro * ranks) == 0:
                fix += f', or "{_ACCUMULATION}" to {total // (micro * ranks)}'
            raise ConfigError(
                f'"{_TOTAL}" is {total}, but {_MICRO} x {_ACCUMULATION} x ranks = '
                f"{micro} x {steps} x {ranks} = {product}: {fix}"
            )
    else:
        factor, name = (micro, _MICRO) if micro else (steps or 1, _ACCUMULATION)
        unit = factor * ranks
        if total % unit:
            below = total // unit * unit
            nearest = " or ".join(str(size) for size in (below, below + unit) if size)
            divisor = f"{name} x ranks = {factor} x {ranks} = {unit}"
            raise ConfigError(
                f'"{_TOTAL}" is {total}, which is not a multiple of '
                f"{divisor if factor > 1 else f'the {ranks} ranks'}: use {nearest}"
            )
        micro, steps = (micro, total // unit) if micro else (total // unit, factor)
    values.update({_TOTAL: total, _MICRO: micro, _ACCUMULATION: steps})
