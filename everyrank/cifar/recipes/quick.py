"""The recipes that are free to choose everything, ``fast`` and ``best``, and their network.

The ideas by which it learns in few epochs are those of Keller Jordan's cifar10-airbench and of
David Page's "How to Train Your ResNet": a fixed first layer that whitens patches, early pooling,
and layers that start out as the identity.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import unfold
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from everyrank.cifar.data.dataset import Split, normalize

from .lenet import Recipe

_SIDE = 32
_WHITENING_IMAGES = 1000
_PATCH = 2
# Jordan's coefficients for the polynomial that pushes singular values towards 1.
_A, _B, _C = 3.4445, -4.7750, 2.0315


class Whiten(nn.Module):
    """Turns each 2 x 2 patch into uncorrelated features, in both signs.

    Neighbouring pixels are nearly equal, so in raw pixels a patch's brightness drowns its edges.
    All features get the same variance but the faintest, which are mostly noise and stay small.
    """

    weight: torch.Tensor
    channels = 2 * 3 * _PATCH**2

    def __init__(self, sample: torch.Tensor) -> None:
        super().__init__()
        patches = unfold(sample, _PATCH, stride=_PATCH).transpose(0, 1).flatten(1).double()
        variances, directions = torch.linalg.eigh(patches @ patches.T / patches.shape[1])
        filters = (directions / (variances + 5e-4).sqrt()).T.float().reshape(-1, 3, _PATCH, _PATCH)
        self.register_buffer("weight", torch.cat([filters, -filters]))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return nn.functional.gelu(nn.functional.conv2d(images, self.weight, stride=_PATCH))


def _convolution(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(convolution.weight.detach()[:inputs])
    norm = nn.BatchNorm2d(outputs)
    norm.weight.requires_grad_(False)  # The next layer can learn a scale just as well.
    return nn.Sequential(convolution, *[nn.MaxPool2d(2)] * pool, norm, nn.GELU())


class Block(nn.Module):
    """Halves the image, then refines it. Three or more convolutions get a shortcut."""

    def __init__(self, inputs: int, width: int, depth: int) -> None:
        super().__init__()
        self.shrink = _convolution(inputs, width, pool=True)
        self.refine = nn.Sequential(*(_convolution(width, width) for _ in range(depth - 1)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.shrink(x)
        return self.refine(x) + x if len(self.refine) > 1 else self.refine(x)


class Network(nn.Module):
    """Maps normalized images to logits. ``sample`` is a few such images, for the whitening."""

    def __init__(self, sample: torch.Tensor, blocks: Sequence[tuple[int, int]]) -> None:
        super().__init__()
        self.whiten = Whiten(sample)
        self.blocks = nn.Sequential()
        inputs = Whiten.channels
        for width, depth in blocks:
            self.blocks.append(Block(inputs, width, depth))
            inputs = width
        self.head = nn.Linear(inputs, 10, bias=False)
        nn.init.normal_(self.head.weight)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        features = self.blocks(self.whiten(images)).amax(dim=(2, 3))
        return self.head(features) / features.shape[1]


def orthogonalize(matrix: torch.Tensor, steps: int = 3) -> torch.Tensor:
    """Keep a wide matrix's singular vectors, and bring its singular values near to each other."""
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=_B, alpha=_C), x, beta=_A)
    return x


class Muon(Optimizer):
    """Muon (Jordan and others, 2024) in groups with ``orthogonal=True``, else Nesterov momentum.

    Muon's weights are also kept at a fixed norm. BatchNorm makes their scale irrelevant to the
    output, so the learning rate alone then says how far a step turns them. ``torch.optim.Muon``
    takes matrices only, and computes in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {"lr": 0.0, "momentum": 0.0, "orthogonal": False})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if "velocity" not in (state := self.state[weight]):
                    state["velocity"] = torch.zeros_like(weight)
                velocity = state["velocity"].mul_(group["momentum"]).add_(weight.grad)
                update = weight.grad.add(velocity, alpha=group["momentum"])
                if group["orthogonal"]:
                    weight.mul_(len(weight) ** 0.5 / weight.norm())
                    last = update.permute(0, 2, 3, 1)  # as stored, so that flattening is free
                    update = orthogonalize(last.flatten(1)).view_as(last).permute(0, 3, 1, 2)
                weight.sub_(update, alpha=group["lr"])


@dataclass(kw_only=True)
class QuickRecipe(Recipe):
    name: str
    epochs: int
    blocks: tuple[tuple[int, int], ...]
    """Each block's channels and number of convolutions."""
    batch_size: int
    shift: int
    """The most pixels by which an image is moved."""
    filter_rate: float
    bias_rate: float
    head_rate: float
    label_smoothing: float = 0.2
    own_optimizer: bool = True

    def config(self) -> dict[str, Any]:
        return {"train_batch_size": self.batch_size, "gradient_clipping": 0.0}

    def model(self, train: Split) -> nn.Module:
        sample = train.images[:: max(1, len(train.images) // _WHITENING_IMAGES)].cpu()
        network = Network(normalize(sample), self.blocks)
        return network.to(memory_format=torch.channels_last)

    def optimizer(self, model: nn.Module, steps: int) -> tuple[Optimizer, LRScheduler]:
        filters, head, biases = (
            [p for p in model.parameters() if p.requires_grad and p.ndim == n] for n in (4, 2, 1)
        )
        optimizer = Muon(
            [
                {"params": filters, "lr": self.filter_rate, "momentum": 0.6, "orthogonal": True},
                {"params": head, "lr": self.head_rate, "momentum": 0.85},
                {"params": biases, "lr": self.bias_rate, "momentum": 0.85},
            ]
        )
        return optimizer, LambdaLR(optimizer, lambda step: max(0.0, 1 - step / steps))

    def inputs(
        self, images: torch.Tensor, seed: int, epoch: int
    ) -> Callable[[torch.Tensor], torch.Tensor]:
        device, count = images.device, len(images)
        # An image is flipped in every other epoch, so that two epochs never show the same side.
        flipped = (np.random.default_rng([seed, 0, 1]).integers(2, size=count) + epoch) % 2
        flips = torch.tensor(flipped == 1, device=device)
        # Each row of this table lists the pixels of one possible window, mirrored at the edges.
        padded = np.pad(np.arange(_SIDE), self.shift, "reflect")
        sources = torch.tensor(padded, device=device).unfold(0, _SIDE, 1)
        windows = np.random.default_rng([seed, epoch, 2]).integers(len(sources), size=(2, count))
        down, right = torch.tensor(windows, device=device)
        pixels = images.permute(0, 2, 3, 1)

        def batch(indices: torch.Tensor) -> torch.Tensor:
            rows, columns = sources[down[indices]], sources[right[indices]]
            columns = torch.where(flips[indices, None], columns.flip(1), columns)
            chosen = pixels[indices[:, None, None], rows[:, :, None], columns[:, None, :]]
            return normalize(chosen.permute(0, 3, 1, 2))

        return batch

    def predict(self, model: Callable[..., torch.Tensor], images: torch.Tensor) -> torch.Tensor:
        """Average over three shifts of the image and their mirror images."""
        padded = nn.functional.pad(normalize(images), [1] * 4, "reflect")
        total = torch.zeros((), device=images.device)
        for start, weight in ((0, 1), (1, 2), (2, 1)):
            view = padded[:, :, start : start + _SIDE, start : start + _SIDE]
            view = view.contiguous(memory_format=torch.channels_last)
            total = total + weight * (model(view) + model(view.flip(3)))
        return total / 8


# The fast recipe was tuned on held-out training images, and the other scaled up from it.
FAST = QuickRecipe(
    name="fast",
    epochs=4,
    blocks=((32, 2), (64, 2), (128, 2)),
    batch_size=240,
    shift=1,
    filter_rate=0.1,
    bias_rate=4.0,
    head_rate=150.0,
)
BEST = QuickRecipe(
    name="best",
    epochs=16,
    blocks=((64, 2), (128, 3), (192, 2)),
    batch_size=384,
    shift=3,
    filter_rate=0.09,
    bias_rate=5.0,
    head_rate=200.0,
)
