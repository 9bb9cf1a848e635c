"""A mixture-of-experts layer whose experts live on different ranks.

It routes as ``deepspeed.moe.layer.MoE`` does with that class's defaults, and draws its random
numbers in the same order, so that one seed sends a token to the same expert on both engines.
Every shape is fixed by the batch size, so the host never waits for a count.
"""

import copy
import math
import re
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from everyrank import current_device

_JITTER = 0.01


def expert_mesh(expert_ranks: int) -> DeviceMesh:
    """Neighbouring ranks divide the "experts" between them; each row is one of the "copies"."""
    shape = (dist.get_world_size() // expert_ranks, expert_ranks)
    return init_device_mesh(current_device().type, shape, mesh_dim_names=("copies", "experts"))


def expert_layers(model: nn.Module) -> list[Any]:
    """The mixture-of-experts layers of a model, ours or DeepSpeed's."""
    return [
        layer
        for layer in model.modules()
        if isinstance(layer, MixtureOfExperts) or hasattr(layer, "deepspeed_moe")
    ]


def is_divided(layer: Any) -> bool:
    """Whether this is such a layer, and other ranks hold some of its experts."""
    if isinstance(layer, MixtureOfExperts):
        return layer._ranks > 1
    return hasattr(layer, "deepspeed_moe") and layer.ep_size != 1


def own_name(model: nn.Module, name: str) -> str:
    """From a :func:`common_name` to the key that ``model`` would have with all experts in it."""
    for path, layer in model.named_modules():
        prefix = f"{path}.".lstrip(".")
        if hasattr(layer, "deepspeed_moe"):
            for ours, theirs in (("experts.", "experts.deepspeed_experts."), ("gate.", "gate.wg.")):
                if name.startswith(prefix + ours):
                    return f"{prefix}deepspeed_moe.{theirs}{name.removeprefix(prefix + ours)}"
    return name


def common_name(model: nn.Module, name: str) -> str:
    """A key of DeepSpeed's layer as :class:`MixtureOfExperts` has it. Other keys are unchanged."""
    if match := re.fullmatch(r"(.*?)deepspeed_moe\.experts\.deepspeed_experts\.(\d+)(\..*)", name):
        prefix, index, rest = match.groups()
        layer: Any = model.get_submodule(prefix.rstrip("."))
        first = dist.get_rank() % layer.ep_size * layer.num_local_experts
        return f"{prefix}experts.{first + int(index)}{rest}"
    return name.replace("deepspeed_moe.gate.wg.", "gate.")


class MixtureOfExperts(nn.Module):
    """Maps ``(tokens, width)`` to a tensor of that shape and the layer's balancing loss."""

    def __init__(
        self,
        width: int,
        expert: nn.Module,
        count: int,
        mesh: DeviceMesh | None,
        *,
        k: int,
        min_capacity: int,
        noisy_gate_policy: str | None,
        use_residual: bool,
    ) -> None:
        super().__init__()
        self.count, self.mesh = count, mesh
        self.top_k, self.min_capacity, self.noise = k, min_capacity, noisy_gate_policy
        self._group = None if mesh is None else mesh.get_group("experts")
        self._ranks = 1 if self._group is None else self._group.size()
        held = count // self._ranks
        first = 0 if self._group is None else self._group.rank() * held
        self.gate = nn.Linear(width, count, bias=False)
        self.experts = _Experts(expert, range(first, first + held))
        self.mlp = expert if use_residual else None
        self.coefficient = nn.Linear(width, 2) if use_residual else None

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        tokens, width = x.shape
        capacity = max(math.ceil(tokens / self.count * self.top_k), self.min_capacity)
        with torch.autocast(x.device.type, enabled=False):
            chosen, weights, kept, balance = self._route(x.to(self.gate.weight.dtype), capacity)

        # Each expert has `capacity` seats. Dropped tokens all share one more, which is cut off.
        spare = self.count * capacity
        place = ((chosen.cumsum(0) - 1) * chosen).sum(1)
        seats = torch.where(kept, chosen.long().argmax(1) * capacity + place, spare)
        sent = x.new_zeros(spare + 1, width).index_add(0, seats, x.repeat(self.top_k, 1))[:-1]
        received = self._exchange(sent).view(self._ranks, -1, capacity, width)
        returned = self._exchange(self.experts(received).view(spare, width))
        results = torch.cat([returned, returned.new_zeros(1, width)]).index_select(0, seats)
        output = (results * weights[:, None]).view(self.top_k, tokens, width).sum(0).to(x.dtype)

        if self.mlp is not None and self.coefficient is not None:
            mix = self.coefficient(x).softmax(dim=1)
            output = output * mix[:, :1] + self.mlp(x) * mix[:, 1:]
        return output, balance

    def _route(self, x: torch.Tensor, capacity: int) -> tuple[torch.Tensor, ...]:
        """Choose experts. A route is a token's first or second choice; first choices come first.

        Returns each route's expert as a one-hot row (empty if the route was dropped), its weight,
        whether it was kept, and the balancing loss.
        """
        noise = self.noise if self.training else None
        if noise == "Jitter":
            x = x * (1 - _JITTER + 2 * _JITTER * torch.rand(x.shape, device=x.device))
        logits = self.gate(x)
        probabilities = logits.softmax(dim=1)
        first = _best(logits + _gumbel(logits) if noise == "RSample" else probabilities)
        balance = (probabilities.mean(0) * first.float().mean(0)).sum() * self.count

        if self.top_k == 1:
            # A full expert draws lots, so that tokens late in the batch don't always lose.
            lots = first * torch.rand(first.shape, device=x.device)
            winners = lots.topk(min(capacity, len(x)), dim=0).indices
            chosen = first & torch.zeros_like(first).scatter(0, winners, True)
            weights = (probabilities * chosen).sum(1)
        else:
            second = _best((logits + _gumbel(logits)).masked_fill(first, -math.inf))
            chosen = torch.cat([first, second])
            chosen = chosen & (chosen.cumsum(0) <= capacity)
            pairs = (probabilities * chosen.view(2, *first.shape)).sum(2)
            weights = (pairs / pairs.sum(0).clamp(min=torch.finfo(pairs.dtype).eps)).flatten()
        return chosen, weights, chosen.any(1), balance

    def _exchange(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self._ranks == 1 else _AllToAll.apply(rows, self._group)


class _Experts(nn.Module):
    """This rank's experts, named by their index among all of the layer's."""

    def __init__(self, expert: nn.Module, indices: range) -> None:
        super().__init__()
        for index in indices:
            self.add_module(str(index), copy.deepcopy(expert))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # x: (sending rank, expert, seat, width)
        return torch.stack([expert(x[:, i]) for i, expert in enumerate(self.children())], dim=1)


class _AllToAll(torch.autograd.Function):
    """Sends part ``i`` of the rows to rank ``i``. Gradients return by the same exchange."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        received = rows.new_empty(rows.shape)
        dist.all_to_all_single(received, rows.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _AllToAll.apply(gradients[0], ctx.group), None


def _best(scores: torch.Tensor) -> torch.Tensor:
    return scores.argmax(1, keepdim=True) == torch.arange(scores.shape[1], device=scores.device)


def _gumbel(like: torch.Tensor) -> torch.Tensor:
    """Noise that turns an argmax of logits into a sample from their softmax."""
    uniform = torch.rand(like.shape, device=like.device).clamp(min=torch.finfo(torch.float32).tiny)
    return -(-uniform.log()).log()
