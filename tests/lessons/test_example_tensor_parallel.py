"""``examples/tensor_parallel.py`` with biases, a frozen weight and several groups."""

import copy
import runpy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from everyrank import examples, launch


def split_in_pairs():
    split_region = runpy.run_path(str(examples.path("tensor_parallel.py")))["split_region"]
    pair, _ = dist.new_subgroups(2)
    torch.manual_seed(dist.get_rank() // 2)  # A sum that strayed outside its pair would show.
    whole = nn.Sequential(nn.Linear(3, 8), nn.GELU(), nn.Linear(8, 3)).double()
    whole[0].weight.requires_grad_(False)
    split = copy.deepcopy(whole)
    split_region(split, columns=["0"], rows=["2"], group=pair)

    x = torch.randn(5, 3, dtype=torch.float64)
    results = []
    for model in (whole, split):
        mine = x.clone().requires_grad_()
        y = model(mine)
        y.square().sum().backward()
        results.append((y, mine.grad))
    assert_close(*results)

    place = dist.get_rank(pair)
    assert split[0].weight.grad is None
    assert_close(split[0].bias.grad, whole[0].bias.grad.chunk(2)[place])
    assert_close(split[2].weight.grad, whole[2].weight.grad.chunk(2, dim=1)[place])
    assert_close(split[2].bias.grad, whole[2].bias.grad)

    with pytest.raises(ValueError, match="7 features can't be split evenly among 2 ranks"):
        split_region(nn.Sequential(nn.Linear(3, 7)), columns=["0"], rows=[], group=pair)
    return place


def test_a_split_region_equals_the_whole():
    assert launch(split_in_pairs, world_size=4, device="cpu") == [0, 1, 0, 1]
