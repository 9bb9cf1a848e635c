"""The engine that stands on PyTorch's DDP, ZeroRedundancyOptimizer and FSDP2."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from everyrank._torch.training import (
    divide_all,
    hide_from_ddp,
    local_optimizer,
    multiply_all,
    stay_gathered_in_state_dict,
    step_unless,
)

from .base import Engine, Moments, Schedule, Weights, make_contiguous, place_state
from .config import Config, ConfigError
from .experts import MixtureOfExperts, expert_layers, expert_mesh
from .optim import LateCount, LossScale, optimizer_class
from .parts import own_part
from .schedules import build_scheduler


class TorchEngine(Engine):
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
        layers = expert_layers(module)
        if not all(isinstance(layer, MixtureOfExperts) for layer in layers):
            raise ConfigError('these experts are DeepSpeed\'s own: pass engine="deepspeed"')
        if optimizer is not None and (config.stage or layers):
            raise ConfigError(
                "the torch engine shards only an optimizer that it builds: describe it in the "
                'config\'s "optimizer", or use stage 0 and no experts'
            )
        experts = [layer.get_submodule("experts") for layer in layers]
        copies = self._place_experts(layers, experts)
        # FSDP2 replaces every parameter, so they are followed by name.
        names = {p: name for name, p in module.named_parameters()}
        expert_names = {names[p] for expert in experts for p in expert.parameters()}
        groups = [
            group | {"params": [names[p] for p in group["params"]]} for group in _groups(parameters)
        ]
        # The wrappers are not submodules: they would put every weight into state_dict() twice.
        self._stage: Replicated | Sharded
        if config.stage >= 2:
            self._stage = Sharded(module, experts, copies, device, config.stage)
        else:
            if config.stage == 1:
                make_contiguous(module)
            self._stage = Replicated(module, experts, copies)
        self._named = dict(module.named_parameters())

        def build(for_experts: bool) -> Optimizer:
            def pick(group: list[str]) -> list[nn.Parameter]:
                return [self._named[n] for n in group if (n in expert_names) == for_experts]

            picked = [group | {"params": pick(group["params"])} for group in groups]
            return self._build_optimizer(picked, copies if for_experts else None)

        self.optimizer = build(False) if optimizer is None else optimizer
        # An expert's state is divided among its own copies, so it needs an optimizer of its own.
        self._optimizers = [self.optimizer, *([build(True)] if experts else [])]
        self._updated = [[p for g in o.param_groups for p in g["params"]] for o in self._optimizers]
        if lr_scheduler is None:
            self.lr_scheduler = build_scheduler(config, self.optimizer)
        else:
            made = lr_scheduler(self.optimizer) if callable(lr_scheduler) else lr_scheduler
            self.lr_scheduler = made
        fp16 = config.precision == "fp16"
        self._scale = LossScale(config.section("fp16"), device) if fp16 else None
        # Of the last step: 1 if it overflowed, and 2 if it did so at the lowest scale.
        self._last_overflow: LateCount | None = None
        if isinstance(self._stage, Sharded):
            self._stage.deal_in_whole_weights(module)

    def _place_experts(self, layers: list[Any], experts: list[nn.Module]) -> DeviceMesh | None:
        """Start each expert's copies from the same weights. Returns the mesh of those copies."""
        self._expert_ranks = 1
        if not layers:
            return None
        mesh = layers[0].mesh or expert_mesh(1)
        self._expert_ranks = mesh["experts"].size()
        for expert in experts:
            for parameter in expert.parameters():
                dist.broadcast(parameter.detach(), group=mesh.get_group("copies"), group_src=0)
        return mesh["copies"]

    def _build_optimizer(self, groups: list[dict[str, Any]], among: DeviceMesh | None) -> Optimizer:
        kind, options = optimizer_class(self._config, self.device)
        if self._config.stage != 1:
            return kind(groups, **options)
        # Imported here because it takes a second, which the other stages need not pay.
        from torch.distributed.optim import ZeroRedundancyOptimizer

        ranks = None if among is None else among.get_group()
        return ZeroRedundancyOptimizer(groups, kind, ranks, True, **options)

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        precision = torch.autocast(self.device.type, self._dtype) if self._dtype else nullcontext()
        with precision, self._synchronization():
            return self._stage.forward(*args, **kwargs)

    def backward(self, loss: torch.Tensor) -> torch.Tensor:
        if self._config.accumulation_steps > 1:
            loss = loss / self._config.accumulation_steps
        with self._synchronization():
            (loss.float() * self._scale.value if self._scale else loss).backward()
        return loss

    def _synchronization(self) -> AbstractContextManager[Any]:
        last = self.is_gradient_accumulation_boundary()
        return nullcontext() if last else self._stage.accumulating()

    def _step(self) -> None:
        if not self.is_gradient_accumulation_boundary():
            return
        self._settle()
        overflow = self._prepare_gradients()
        for other in self._optimizers[1:]:
            for theirs, ours in zip(other.param_groups, self.optimizer.param_groups, strict=True):
                theirs.update({key: ours[key] for key in ("lr", "betas") if key in ours})
        for optimizer in self._optimizers:
            if overflow is None:
                optimizer.step()
            else:
                step_unless(overflow, optimizer)
        for parameters in self._updated:
            for parameter in parameters:
                parameter.grad = None
        self._stage.gather()
        if overflow is not None and self._scale is not None:
            # The schedule must not count a skipped step, but can wait until the next to know.
            self._last_overflow = LateCount(overflow.long() + self._scale.update(overflow))
        elif self.lr_scheduler is not None:
            self.lr_scheduler.step()

    def _settle(self) -> None:
        late, self._last_overflow = self._last_overflow, None
        if late is None:
            return
        overflow = int(late)
        self._count_update(skipped=overflow > 0, at_lowest_scale=overflow == 2)
        if not overflow and self.lr_scheduler is not None:
            self.lr_scheduler.step()

    @torch.no_grad()
    def _prepare_gradients(self) -> torch.Tensor | None:
        """Average, unscale and clip. In float16, returns whether any rank overflowed."""
        self._stage.finish_gradients()
        dense, *rest = [[_local(p.grad) for p in ps if p.grad is not None] for ps in self._updated]
        experts = rest[0] if rest else []
        if self._expert_ranks > 1:
            # An expert has summed the gradients of every rank that sent it tokens.
            divide_all(experts, self._expert_ranks)
        limit = self.gradient_clipping()
        if not (limit or self._scale) or not (dense or experts):
            return None
        norm, overflow = self._norm(dense, experts), None
        if self._scale is None:
            factor = (limit / (norm + 1e-6)).clamp_(max=1.0)
        else:
            overflow, factor = ~norm.isfinite(), self._scale.value.reciprocal()
            if limit:
                factor = factor * (limit / (norm * factor + 1e-6)).clamp_(max=1.0)
        multiply_all(dense + experts, factor)
        return overflow

    def _norm(self, dense: list[torch.Tensor], experts: list[torch.Tensor]) -> torch.Tensor:
        """The norm of the whole model's gradient, the same on every rank."""
        norm = nn.utils.get_total_norm(dense)
        sharded = self._config.stage >= 2
        if not sharded and not experts:
            return norm
        # Each rank adds its share of what several ranks hold alike.
        ranks = dist.get_world_size()
        squares = norm.square() / (1 if sharded else ranks)
        if experts:
            copies = 1 if sharded else ranks // self._expert_ranks
            squares += nn.utils.get_total_norm(experts).square() / copies
        dist.all_reduce(squares)
        return squares.sqrt()

    def _read(self) -> tuple[Weights, Moments]:
        weights = {name: _whole(value) for name, value in own_part(self.module).items()}
        moments = {
            name: {key: _whole(value) for key, value in optimizer.state[parameter].items()}
            for name, parameter in self._named.items()
            for optimizer in map(local_optimizer, self._optimizers)
            if optimizer.state.get(parameter)
        }
        return weights, moments

    @torch.no_grad()
    def _write(self, weights: Weights, moments: Moments) -> None:
        self._stage.release()
        for name, tensor in own_part(self.module).items():
            tensor.copy_(_like(weights[name], tensor))
        self._stage.gather()
        names = {parameter: name for name, parameter in self._named.items()}
        for optimizer in map(local_optimizer, self._optimizers):
            optimizer.state.clear()
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    if entry := moments.get(names[parameter]):
                        optimizer.state[parameter] = place_state(entry, parameter, group, _like)

    def _loss_scale(self) -> dict[str, float] | None:
        return self._scale.state() if self._scale and self._scale.dynamic else None

    def _set_loss_scale(self, state: dict[str, float]) -> None:
        assert self._scale is not None
        self._scale.load(state)

    def _seek_schedule(self, updates: int) -> None:
        self.lr_scheduler.seek(updates)


def _groups(parameters: list[Any]) -> list[dict[str, Any]]:
    """Whatever an optimizer accepts, as groups whose "params" can be iterated over."""
    if not parameters or not isinstance(parameters[0], dict):
        return [{"params": parameters}]
    return [
        g | {"params": [g["params"]]} if torch.is_tensor(g["params"]) else g for g in parameters
    ]


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _whole(value: Any) -> Any:
    return value.full_tensor() if isinstance(value, DTensor) else value


def _like(whole: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """A copy of ``whole`` with the device, sharding and memory format of ``model``."""
    if isinstance(model, DTensor):
        copy = whole.to(model.device, copy=True)
        return distribute_tensor(copy, model.device_mesh, model.placements, src_data_rank=None)
    return torch.empty_like(model, dtype=whole.dtype).copy_(whole)


class Replicated:
    """Stages 0 and 1: every rank has all parameters, and DDP averages their gradients.

    ``experts`` are the modules that differ between ranks; ``copies`` is the mesh of the ranks
    that hold the same ones as this rank.
    """

    def __init__(
        self, module: nn.Module, experts: list[nn.Module], copies: DeviceMesh | None
    ) -> None:
        self._module, self._copies = module, copies
        self._experts = [p for expert in experts for p in expert.parameters()]
        if self._experts:
            mine = set(self._experts)
            hide_from_ddp(module, [name for name, p in module.named_parameters() if p in mine])
        # As in DeepSpeed, each rank keeps its own buffers, which saves a broadcast in every step.
        self.ddp = DistributedDataParallel(
            module, gradient_as_bucket_view=True, forward_sync_buffers=False
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # Without gradients DDP may still communicate, and ranks could not differ.
        return (self.ddp if torch.is_grad_enabled() else self._module)(*args, **kwargs)

    def accumulating(self) -> AbstractContextManager[Any]:
        return self.ddp.no_sync()

    def finish_gradients(self) -> None:
        if self._copies is None or self._copies.size() == 1:
            return
        gradients = [p.grad for p in self._experts if p.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / self._copies.size()
        dist.all_reduce(flat, group=self._copies.get_group())
        parts = flat.split([gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view_as(gradient))

    def release(self) -> None:
        """Nothing is ever gathered, so nothing is to be dropped."""

    def gather(self) -> None:
        """The parameters are always whole."""


class Sharded:
    """Stages 2 and 3: FSDP2 leaves each rank a slice of every gradient and parameter.

    Stage 2 gathers the parameters after each update, so that between steps they are whole.
    Stage 3 gathers a layer's parameters for each use.
    """

    def __init__(
        self,
        module: nn.Module,
        experts: list[nn.Module],
        copies: DeviceMesh | None,
        device: torch.device,
        stage: int,
    ) -> None:
        make_contiguous(module)
        # Unlike DDP, FSDP2 does not start all ranks from the same weights.
        own = {p for expert in experts for p in expert.parameters()}
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor not in own:
                dist.broadcast(tensor.detach(), src=0)
        everyone = init_device_mesh(device.type, (dist.get_world_size(),))
        units = [(expert, copies) for expert in experts]
        units += [(layer, everyone) for layer in (*_untied_layers(module), module)]
        for unit, mesh in units:
            fully_shard(unit, mesh=mesh, reshard_after_forward=stage == 3)
        self._units = [unit for unit in module.modules() if isinstance(unit, FSDPModule)]
        for sharded in self._units:
            sharded.set_reshard_after_backward(stage == 3, recurse=False)
        self.forward, self._stays_whole = module.__call__, stage == 2

    def deal_in_whole_weights(self, module: nn.Module) -> None:
        """Make ``load_state_dict`` take whole tensors, and at stage 2 ``state_dict`` give them.

        Call it once the optimizer has its slices, which gathered parameters would hide from it.
        """
        self.gather()
        if self._stays_whole:
            stay_gathered_in_state_dict(module)
        for each in module.modules():
            each.register_load_state_dict_pre_hook(_slice_for_loading)
            each.register_load_state_dict_post_hook(lambda *_: self.gather())

    def accumulating(self) -> AbstractContextManager[Any]:
        # Holding back the reduction would keep whole gradients, which these stages must not.
        return nullcontext()

    def finish_gradients(self) -> None:
        self.release()

    def release(self) -> None:
        """Drop gathered parameters, which the coming change to the slices would leave stale."""
        for unit in self._units:
            unit.reshard()

    def gather(self) -> None:
        """At stage 2, make the parameters whole again after their slices have changed."""
        if self._stays_whole:
            for unit in self._units:
                unit.unshard()


def _slice_for_loading(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """FSDP2's own hook has dropped any gathered parameters by now."""
    for name, parameter in module.named_parameters(recurse=False):
        whole = state.get(prefix + name)
        if torch.is_tensor(whole) and not isinstance(whole, DTensor):
            state[prefix + name] = _like(whole.detach(), parameter)


def _untied_layers(module: nn.Module) -> list[nn.Module]:
    """The layers to gather one at a time. A weight that two of them share stays with the root."""
    layers = list(_layers(module))
    uses = Counter(p for layer in layers for p in layer.parameters())
    uses.update(module.parameters(recurse=False))
    return [layer for layer in layers if {uses[p] for p in layer.parameters()} == {1}]


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            yield from _layers(child)
        elif not isinstance(child, nn.ParameterList | nn.ParameterDict):
            yield child
