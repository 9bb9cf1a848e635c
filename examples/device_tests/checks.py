"""What to check, as plain functions of a device that any test runner can call on each rank."""

from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def check_collectives(device: torch.device) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    rows = torch.arange(4.0 * size, device=device).view(size, 4)
    mesh = init_device_mesh(device.type, (size,))
    assert_close(funcol.all_reduce(rows[rank], "sum", mesh), rows.sum(0))
    assert_close(funcol.broadcast(rows[rank], 1, mesh), rows[1])


def problem(device: torch.device) -> tuple[nn.Module, Tensor, list[Tensor]]:
    """A model, this rank's share of a batch, and one process's gradients on the whole of it."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3), nn.Tanh())
    batch = torch.randn(dist.get_world_size(), 4, 8)
    expected = torch.autograd.grad(model(batch).square().mean(), list(model.parameters()))
    return model.to(device), batch[dist.get_rank()].to(device), [g.to(device) for g in expected]


def check_compiled_ddp(device: torch.device) -> None:
    model, share, expected = problem(device)
    compiled: Any = torch.compile(model, backend="aot_eager", fullgraph=True)
    ddp = DistributedDataParallel(compiled)
    ddp(share).square().mean().backward()
    assert_close([p.grad for p in model.parameters()], expected)
    # Had nothing been compiled, the gradients would still be right.
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def check_fsdp(device: torch.device) -> None:
    model, share, expected = problem(device)
    fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    model(share).square().mean().backward()
    grads: list[Any] = [p.grad for p in model.parameters()]
    assert all(len(g.to_local()) < len(g) for g in grads)
    assert_close([g.full_tensor() for g in grads], expected)
