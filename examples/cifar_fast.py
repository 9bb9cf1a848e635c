"""CIFAR-10 in few calls and few images: resident data, a whitening first layer, and Muon.

torchrun --standalone --nproc-per-node 2 cifar_fast.py
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from cifar_data import load, parse_flags, say

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed

BATCH = 128  # over all ranks


def main() -> None:
    args = parse_flags(epochs=3)
    train_set, test_set = load(args.data, transform=np.array)
    device = init_distributed()
    images, labels = resident(train_set, device)
    torch.manual_seed(0)  # So all ranks shuffle alike.
    order = torch.cat([torch.randperm(len(labels)) for _ in range(args.epochs)])
    batches = order[: len(order) // BATCH * BATCH].view(-1, BATCH)
    model = make_model(whitening(images[order[:640]].cpu())).to(device)

    losses, rates = [], torch.linspace(1, 0, len(batches)).tolist()
    for step, loss in enumerate(train(model, images, labels, batches, rates), 1):
        losses.append(loss)
        if step % args.log_interval == 0:  # Only here does Python wait for the device.
            mean, losses = torch.stack(losses).mean(), []
            dist.all_reduce(mean, op=dist.ReduceOp.AVG)
            say(f"step {step}: loss {mean:.2f}")
        if step == args.max_steps:
            break
    if dist.get_rank() == 0 and not args.max_steps:
        images, labels = resident(test_set, device)
        with torch.no_grad():
            guesses = torch.cat([model.eval()(normalize(x)).argmax(1) for x in images.split(500)])
        say(f"accuracy: {(guesses == labels).float().mean():.1%} of {len(labels):,} images")
    dist.barrier()  # So that no rank exits while the backend is still at work


def resident(dataset: Any, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Put all images on the device as bytes. Their memory stays channels-last."""
    images, labels = zip(*dataset, strict=True)
    pixels = torch.from_numpy(np.stack(images)).to(device)
    return pixels.permute(0, 3, 1, 2), torch.tensor(labels, device=device)


def normalize(images: torch.Tensor) -> torch.Tensor:
    return (images.float() - 120) / 64


def whitening(images: torch.Tensor) -> torch.Tensor:
    """Return 12 filters that turn 2 by 2 patches into uncorrelated features of equal size."""
    patches = F.unfold(normalize(images), 2, stride=2).transpose(0, 1).flatten(1).double()
    variances, directions = torch.linalg.eigh(patches @ patches.T / patches.shape[1])
    directions *= directions[0].sign()  # Each one's sign is arbitrary, and differs by machine.
    return (directions / variances.sqrt()).T


def make_model(filters: torch.Tensor) -> nn.Module:
    torch.manual_seed(0)
    stem = nn.Conv2d(3, 12, 2, stride=2, bias=False).requires_grad_(False)
    stem.weight.copy_(filters.reshape(12, 3, 2, 2))
    layers: list[nn.Module] = [stem]
    for inputs, outputs in ((12, 24), (24, 48), (48, 64)):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def orthogonalize(gradient: torch.Tensor) -> torch.Tensor:
    """Even out the singular values, by the polynomial of Keller Jordan's Muon."""
    x = gradient.flatten(1) / gradient.norm()
    for _ in range(3):
        gram = x @ x.T
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.7750 * gram) @ x
    return x.view(gradient.shape)


def train(
    model: nn.Module,
    images: torch.Tensor,
    labels: torch.Tensor,
    batches: torch.Tensor,
    rates: list[float],
    muon: bool = True,
) -> Iterator[torch.Tensor]:
    """Make an update for each row of indices, at that share of the full rate. Yield the losses."""
    ddp = DistributedDataParallel(model)
    trained = [p for p in model.parameters() if p.requires_grad]
    momenta = {p: torch.zeros_like(p) for p in trained if muon and p.ndim == 4}
    adam = torch.optim.Adam([p for p in trained if p not in momenta], fused=True)
    mine = batches[:, dist.get_rank() :: dist.get_world_size()].to(images.device)
    for batch, rate in zip(mine, rates, strict=True):
        loss = F.cross_entropy(ddp(normalize(images[batch])), labels[batch])
        loss.backward()
        adam.param_groups[0]["lr"] = 0.01 * rate
        adam.step()
        for weight, momentum in momenta.items():
            assert weight.grad is not None
            momentum.mul_(0.6).add_(weight.grad)
            weight.detach().sub_(orthogonalize(momentum), alpha=0.1 * rate)
        ddp.zero_grad()
        yield loss.detach()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
