"""Two engines behind DeepSpeed's calls: one on PyTorch's own parts, and the real library.

The public names are those of ``everyrank.cifar``.
"""

from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from everyrank import current_device, init_distributed

from .base import Engine, Schedule
from .config import Config, ConfigError, ConfigSource, resolve_config
from .on_deepspeed import DeepSpeedEngine
from .on_torch import TorchEngine
from .parts import refuse_parts

ENGINES = {"torch": TorchEngine, "deepspeed": DeepSpeedEngine}


class _Loader(DataLoader[Any]):
    @property
    def data_sampler(self) -> Any:
        return self.sampler


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    model_parameters: Iterable[Any] | None = None,
    training_data: Dataset[Any] | None = None,
    lr_scheduler: Schedule | None = None,
    *,
    config: ConfigSource | Config | None = None,
    engine: str = "torch",
) -> tuple[Engine, Optimizer, DataLoader[Any] | None, Any]:
    """Make an :class:`Engine`, as ``deepspeed.initialize`` does. Call it on every rank.

    It joins the process group if there is none, and moves ``model`` to this rank's device.
    ``config`` is a dict or the path of a JSON or Hjson file; ``args.deepspeed_config`` may name
    the file instead. An ``optimizer`` or ``lr_scheduler`` given here replaces the config's.
    ``engine`` is ``"torch"``, or ``"deepspeed"`` for the real library.

    Returns ``(engine, optimizer, loader, lr_scheduler)``. The loader yields this rank's
    micro-batches of ``training_data``; call ``loader.sampler.set_epoch`` before each epoch.
    As in DeepSpeed, that sampler is also ``loader.data_sampler``.
    """
    if model is None:
        raise TypeError("initialize() needs model=; its first positional argument is args")
    if engine not in ENGINES:
        raise ConfigError(f'engine must be "torch" or "deepspeed", not {engine!r}')
    from_args = getattr(args, "deepspeed_config", None)
    source = from_args if config is None else config
    if source is None or (config is not None and from_args is not None):
        raise ConfigError("give exactly one of config= and args.deepspeed_config")

    device = current_device() if dist.is_initialized() else init_distributed()
    if not isinstance(source, Config):
        source = resolve_config(source, dist.get_world_size())
    source.check_engine(engine)
    if optimizer is None and "optimizer.type" not in source.values:
        raise ConfigError('the config has no "optimizer": add one, or pass optimizer=')
    notes = [*source.notes, *source.without_effect(engine)]
    for name, given in (("optimizer", optimizer), ("scheduler", lr_scheduler)):
        if given is not None and source.section(name):
            notes.append(f"without effect (one was passed to initialize): {name}")
    if dist.get_rank() == 0:
        for note in notes:
            print(f"config: {note}")

    model.to(device)
    parameters = list(model.parameters() if model_parameters is None else model_parameters)
    made = ENGINES[engine](model, source, device, parameters, optimizer, lr_scheduler)
    refuse_parts(model, sharded=source.stage >= 2)
    loader = None
    if training_data is not None:
        sampler: DistributedSampler[Any] = DistributedSampler(training_data)
        drop = source.values.get("dataloader_drop_last", False)
        loader = _Loader(training_data, source.micro_batch_size, sampler=sampler, drop_last=drop)
    return made, made.optimizer, loader, made.lr_scheduler
