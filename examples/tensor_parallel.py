"""Megatron-style tensor parallelism in plain PyTorch, to copy beside your own script.

    split_region(block.attention, columns=["query", "key", "value"], rows=["out"])
    split_region(block.mlp, columns=["up"], rows=["down"])

Split before you make the optimizer. The ranks of a group need the same weights and the same batch.
Biases and frozen parameters are handled. A region must take its one differentiable input as its
first positional argument, and have no parameters but those of the named layers, none of them tied.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import linear

Group = dist.ProcessGroup | None  # None stands for all ranks.


def summed(x: Tensor, group: Group) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)  # Autograd may still need x.
    dist.all_reduce(total, group=group)
    return total


class Enter(torch.autograd.Function):
    """Megatron's f, or copy_to_tensor_model_parallel_region."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return summed(gradient, ctx.group), None


class Leave(torch.autograd.Function):
    """Megatron's g, or reduce_from_tensor_model_parallel_region."""

    @staticmethod
    def forward(ctx: Any, term: Tensor, group: Group) -> Tensor:
        return summed(term, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def my_shard(whole: Tensor, dim: int, group: Group) -> nn.Parameter:
    ranks = dist.get_world_size(group)
    if whole.shape[dim] % ranks:
        raise ValueError(f"{whole.shape[dim]} features can't be split evenly among {ranks} ranks.")
    shard = whole.detach().chunk(ranks, dim)[dist.get_rank(group)]
    copy = shard.clone(memory_format=torch.contiguous_format)  # A view would keep the whole alive.
    return nn.Parameter(copy, requires_grad=whole.requires_grad)


class ColumnLinear(nn.Module):
    """Megatron's ColumnParallelLinear, less its Enter, which a region's layers share."""

    def __init__(self, layer: nn.Linear, group: Group = None) -> None:
        super().__init__()
        self.weight = my_shard(layer.weight, 0, group)  # nn.Linear stores its matrix transposed.
        self.bias = None if layer.bias is None else my_shard(layer.bias, 0, group)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class RowLinear(nn.Module):
    """Megatron's RowParallelLinear."""

    def __init__(self, layer: nn.Linear, group: Group = None) -> None:
        super().__init__()
        self.weight = my_shard(layer.weight, 1, group)
        self.bias, self.group = layer.bias, group

    def forward(self, x: Tensor) -> Tensor:
        total = Leave.apply(linear(x, self.weight), self.group)
        return total if self.bias is None else total + self.bias  # Once, not in every term.


def split_region(
    region: nn.Module, columns: Sequence[str], rows: Sequence[str], group: Group = None
) -> None:
    """Replace the named linear layers of an attention or an MLP by this rank's shards."""
    for name in columns:
        setattr(region, name, ColumnLinear(getattr(region, name), group))
    for name in rows:
        setattr(region, name, RowLinear(getattr(region, name), group))
    region.register_forward_pre_hook(lambda _, args: (Enter.apply(args[0], group), *args[1:]))
