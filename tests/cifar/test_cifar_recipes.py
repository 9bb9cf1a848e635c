"""The parts of the fast and best recipes, and the shared-memory average."""

import gc
import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from everyrank import RankError, launch, record, span
from everyrank.cifar import Split, normalize
from everyrank.cifar.engine.shared_memory import average_through_shared_memory
from everyrank.cifar.recipes.quick import BEST, FAST, Whiten, orthogonalize

IMAGES = torch.randint(256, (40, 3, 32, 32), generator=torch.Generator().manual_seed(0)).byte()


def test_whitening_decorrelates_patches():
    smooth = nn.functional.avg_pool2d(normalize(IMAGES), 3, 1, 1)
    features = nn.functional.conv2d(smooth, Whiten(smooth).weight[:12], stride=2)
    rows = features.transpose(0, 1).flatten(1)
    torch.testing.assert_close(rows @ rows.T / rows.shape[1], torch.eye(12), atol=0.05, rtol=0)


def test_orthogonalizing_evens_out_singular_values_and_keeps_their_vectors():
    evened = orthogonalize(torch.eye(3, 5) * torch.tensor([[1.0], [0.2], [0.05]]))
    assert evened.diagonal().min() > 0.6 and evened.diagonal().max() < 1.3
    assert evened.count_nonzero() == 3


def test_an_image_is_shifted_and_flipped_in_alternate_epochs():
    padded = normalize(nn.functional.pad(IMAGES.float(), [BEST.shift] * 4, "reflect"))
    windows = padded.unfold(2, 32, 1).unfold(3, 32, 1).flatten(2, 3).transpose(1, 2)

    def found(batch):
        return (windows == batch[:, None]).flatten(2).all(2).any(1)

    first, second = (BEST.inputs(IMAGES, 7, epoch)(torch.arange(40)) for epoch in (0, 1))
    assert 0 < found(first).sum() < 40
    assert torch.equal(found(first), ~found(first.flip(3)))
    assert torch.equal(found(first), found(second.flip(3)))
    assert not torch.equal(first, second.flip(3))
    assert torch.equal(BEST.inputs(IMAGES, 7, 0)(torch.tensor([5, 2])), first[[5, 2]])


@pytest.mark.parametrize("recipe", [FAST, BEST], ids=["fast", "best"])
def test_the_recipe_fits_a_few_images(recipe):
    torch.manual_seed(0)
    split = Split(IMAGES[:10], torch.arange(10))
    model = recipe.model(split)
    optimizer, schedule = recipe.optimizer(model, 8)
    for _ in range(8):
        logits = model(normalize(split.images))
        nn.functional.cross_entropy(logits, split.labels).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    assert torch.equal(logits.argmax(1), split.labels)


def gradients(shared):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 7))
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.001)
    assert not shared or average_through_shared_memory(ddp, 300)
    torch.manual_seed(dist.get_rank())
    with span("steps"):
        for step in range(6):
            time.sleep(0.01 * (step % 3 == dist.get_rank()))
            ddp(torch.randn(4, 300)).sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def test_shared_memory_gives_gloos_average_without_gloo():
    with record() as timeline:
        ours = launch(gradients, True, world_size=3, device="cpu")
    expected = launch(gradients, False, world_size=3, device="cpu")[0]
    torch.testing.assert_close(ours[0], expected)
    torch.testing.assert_close(ours[1:], [ours[0]] * 2, atol=0, rtol=0)
    assert timeline.collectives("all_reduce", during="steps") == []


def test_ranks_on_two_machines_keep_to_gloo():
    def program():
        os.uname = dist.get_rank
        return average_through_shared_memory(DistributedDataParallel(nn.Linear(1, 1)), 300)

    assert launch(program, device="cpu") == [False, False]


def test_a_peer_that_leaves_is_an_error_not_a_hang():
    def program():
        ddp = DistributedDataParallel(nn.Linear(1, 1))
        average_through_shared_memory(ddp, 300)
        if dist.get_rank() == 0:
            ddp(torch.ones(1)).backward()
        del ddp
        gc.collect()

    with pytest.raises(RankError, match="a rank left"):
        launch(program, device="cpu", timeout=30)
