"""Tests for any device, on everyrank's plugin. In this folder: pytest -v test_with_plugin.py"""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from checks import check_collectives, check_compiled_ddp, check_fsdp
from torch.distributed.device_mesh import init_device_mesh


@pytest.mark.ranks(3)
@pytest.mark.min_backend_version(nccl=(2, 10))
def test_collectives(device: torch.device) -> None:
    check_collectives(device)


@pytest.mark.ranks(2)
def test_compiled_ddp(device: torch.device) -> None:
    check_compiled_ddp(device)


@pytest.mark.ranks(2)
def test_fsdp(device: torch.device) -> None:
    check_fsdp(device)


@pytest.mark.ranks(2)
def test_broadcast(device: torch.device) -> None:
    """Wrong on purpose: a functional collective returns its result, and leaves x alone."""
    mesh = init_device_mesh(device.type, (2,))
    x = torch.tensor([7, dist.get_rank()], device=device)
    funcol.broadcast(x, 0, mesh).wait()
    assert x.tolist() == [7, 0]
