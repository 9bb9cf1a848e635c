"""What ``everyrank._torch.training`` relies on PyTorch to do."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from everyrank import launch
from everyrank._torch import training


def test_ddp_neither_broadcasts_nor_averages_a_hidden_parameter():
    def program():
        model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
        for parameter in model.parameters():
            nn.init.constant_(parameter, dist.get_rank() + 1)
        training.hide_from_ddp(model, ["1.bias"])
        ddp = DistributedDataParallel(model)
        (ddp(torch.ones(1)) * (dist.get_rank() + 1)).backward()
        return [(layer.bias.item(), layer.bias.grad.item()) for layer in model]

    assert launch(program, world_size=2, device="cpu") == [[(1, 1.5), (1, 1)], [(1, 1.5), (2, 2)]]


def test_tensors_are_scaled_in_place_and_round_as_they_would_alone():
    tensors = [torch.linspace(1, 2, 12).view(3, 4).T, torch.tensor([7.0]), torch.empty(0)]
    expected = [tensor * torch.tensor(0.3) / 7 for tensor in tensors]
    training.multiply_all(list(tensors), torch.tensor(0.3))
    training.divide_all(list(tensors), 7)
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


def test_each_parameters_state_is_in_the_local_optimizer_of_one_rank():
    def program():
        from torch.distributed.optim import ZeroRedundancyOptimizer

        weights = [nn.Parameter(torch.ones(4)) for _ in range(2)]
        optimizer = ZeroRedundancyOptimizer(weights, torch.optim.SGD, lr=1, momentum=0.5)
        (weights[0] + weights[1]).sum().backward()
        optimizer.step()
        state = training.local_optimizer(optimizer).state
        held = [index for index, weight in enumerate(weights) if weight in state]
        for entry in state.values():  # The next step must read what a resumed run writes here.
            entry["momentum_buffer"].fill_(10)
        optimizer.step()
        return held, torch.cat(weights).tolist()

    assert sorted(launch(program, world_size=2, device="cpu")) == [([0], [-6] * 8), ([1], [-6] * 8)]


class Unread(torch.Tensor):
    """A flag that the host must not read, since on an accelerator it would wait for it."""

    def __bool__(self):
        raise AssertionError("the host read the flag")


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("fused", [True, False])
def test_an_overflow_leaves_no_trace_in_adam(kind, fused):
    def flag(value):
        return torch.tensor(value).as_subclass(Unread if fused else torch.Tensor)

    ours, plain = (nn.Parameter(torch.ones(3)) for _ in range(2))
    optimizer, reference = (kind([weight], lr=0.1, fused=fused) for weight in (ours, plain))
    for gradient in (torch.inf, 1.0, torch.inf, -2.0):
        ours.grad, plain.grad = torch.full((2, 3), gradient)
        training.step_unless(flag(gradient == torch.inf), optimizer)
        if gradient != torch.inf:
            reference.step()
    training.step_unless(flag(True), optimizer)
    optimizer.step()  # The flag does not outlast its step.
    reference.step()
    torch.testing.assert_close(
        (ours, optimizer.state[ours]), (plain, reference.state[plain]), rtol=0, atol=0
    )


@pytest.mark.ranks(2)
def test_a_gathered_model_can_give_its_whole_state_dict(device):
    model = fully_shard(
        torch.nn.Linear(4, 4, device=device), mesh=init_device_mesh(device.type, (2,))
    )
    model.unshard()
    assert isinstance(model.state_dict()["weight"], DTensor)
    model.unshard()
    training.stay_gathered_in_state_dict(model)
    assert not isinstance(model.state_dict()["weight"], DTensor)
