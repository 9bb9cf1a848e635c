"""Today's names work on every PyTorch that we support, whether its own or supplied by us."""

import pickle
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel

from everyrank import current_device


@pytest.mark.ranks(2)
def test_the_single_tensor_collectives():
    device = current_device()
    whole, part = torch.empty(2, device=device), torch.ones(1, device=device) * dist.get_rank()
    dist.all_gather_single(whole, part)
    dist.reduce_scatter_single(part, whole)
    assert (whole.tolist(), part.item()) == ([0, 1], 2 * dist.get_rank())
    assert functional.all_gather_single(part, 0, dist.group.WORLD).tolist() == [0, 2]
    assert functional.reduce_scatter_single(whole, "sum", 0, dist.group.WORLD) == part


@pytest.mark.ranks(2)
def test_ddp_can_share_buffers_at_the_start_only():
    norm = torch.nn.BatchNorm1d(1).to(current_device()).eval()
    norm.running_mean += 1 + dist.get_rank()
    ddp = DistributedDataParallel(norm, forward_sync_buffers=False)
    norm.running_mean += dist.get_rank()
    ddp(torch.ones(2, 1, device=current_device()))
    assert norm.running_mean.item() == 1 + dist.get_rank()


@pytest.mark.ranks(1)
def test_object_collectives_can_refuse_code():
    dist.all_gather_object(box := [None], Fraction(1, 3))
    assert box == [Fraction(1, 3)]
    with pytest.raises(pickle.UnpicklingError):
        dist.all_gather_object(box, Fraction(1, 3), weights_only=True)
