"""Parts of lessons under conditions that other hardware brings, imitated on the CPU."""

import pytest
import torch
from lesson_parts import borrow
from torch import nn
from torch.testing import assert_close

from everyrank import launch

pytestmark = pytest.mark.usefixtures("plain_environment")


def test_ranks_can_meet_at_a_file_as_devices_says(tmp_path):
    def add_up(meeting):
        dist = torch.distributed
        rank = dist.get_rank()
        dist.barrier()
        dist.destroy_process_group()
        dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=2)
        dist.all_reduce(number := torch.tensor(rank + 1))
        dist.destroy_process_group()
        return int(number)

    assert launch(add_up, (tmp_path / "meeting").as_uri(), device="cpu") == [3, 3]


@pytest.mark.parametrize(("lr", "momentum"), [(1.0, 0.0), (0.7, 0.6)])
def test_diloco_follows_one_process_that_plays_every_rank(lr, momentum):
    names = "inputs", "held_out", "error_of", "make_model", "make_optimizer", "diloco"
    torch.manual_seed(0)
    lesson = borrow("less_communication", *names)
    error_of, as_vector = lesson["error_of"], nn.utils.parameters_to_vector
    replicas = [lesson["make_model"]() for _ in range(2)]
    optimizers = [lesson["make_optimizer"](replica) for replica in replicas]
    shared = as_vector(replicas[0].parameters()).detach()
    velocity, curve = torch.zeros_like(shared), []
    for batches in lesson["inputs"].split(lesson["PERIOD"]):
        shares = batches.chunk(2, dim=1)
        for replica, optimizer, share in zip(replicas, optimizers, shares, strict=True):
            for x in share:
                optimizer.zero_grad()
                error_of(replica, x).backward()
                optimizer.step()
        change = sum(as_vector(r.parameters()).detach() for r in replicas) / 2 - shared
        velocity = momentum * velocity + change
        shared = shared + lr * (change + momentum * velocity)
        for replica in replicas:
            nn.utils.vector_to_parameters(shared.clone(), replica.parameters())
        curve.append(error_of(replicas[0], lesson["held_out"]).detach())
    assert_close(launch(lesson["diloco"], lr, momentum), [torch.stack(curve)] * 2)


def test_data_and_evaluation_trains_where_a_move_replaces_the_parameters():
    train = borrow("data_and_evaluation", "train_unevenly")["train_unevenly"]

    def train_with_replacement():
        torch.__future__.set_overwrite_module_params_on_conversion(True)
        return train(True)

    assert_close(launch(train_with_replacement), launch(train, True))


def test_fast_cifars_comparison_survives_tf32(monkeypatch):
    monkeypatch.setenv("EVERYRANK_CIFAR10", "generated")
    train = borrow("fast_cifar", "train")["train"]

    def losses(channels_last, heeds_the_switch):
        """Only the kernel for channels-last uses TF32, which is the worst case."""
        exact = nn.Conv2d._conv_forward

        def tf32(x):  # 10 bits of float32's 23
            rounded = ((x.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)
            return x + (rounded - x.detach())

        def convolve(self, x, weight, bias):
            if channels_last and (torch.backends.cudnn.allow_tf32 or not heeds_the_switch):
                x, weight = tf32(x), tf32(weight)
            return exact(self, x, weight, bias)

        nn.Conv2d._conv_forward = convolve
        return train(True, True, channels_last)[:10]

    plain, heeding, ignoring = (
        launch(losses, *case)[0] for case in [(False, True), (True, True), (True, False)]
    )
    assert_close(heeding, plain, rtol=1e-5, atol=0)
    assert not torch.allclose(ignoring, plain, rtol=1e-5, atol=0)
