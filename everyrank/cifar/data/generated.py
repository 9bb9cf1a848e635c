"""Made-up images with CIFAR-10's shape, for lessons on a machine that lacks the real ones.

Each shows one figure at a random place, size and angle, lighter or darker than a blotchy
background. Colour says nothing about the class and every class's mean image is flat, so a
linear model learns little. The classes come in look-alike pairs, and the angles are wide enough
that a plus can pass for a cross: some confusions remain however long a model trains.
"""

import math

import torch
import torch.nn.functional as F

from .dataset import Dataset, Split

_CLASSES = (
    "disc",
    "square",
    "ring",
    "frame",
    "plus",
    "cross",
    "rows",
    "columns",
    "peak",
    "funnel",
)


def generate(train: int = 12_000, test: int = 2_000) -> Dataset:
    """The same images on every call."""
    generator = torch.Generator().manual_seed(0)
    splits = _split(train, generator), _split(test, generator)
    return Dataset(*splits, name="generated shapes", classes=_CLASSES, generated=True)


def _split(count: int, generator: torch.Generator) -> Split:
    labels = torch.arange(count) % len(_CLASSES)
    images = torch.empty(count, 32, 32, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
    for label, name in enumerate(_CLASSES):
        own = images[label :: len(_CLASSES)]
        own.copy_(_draw(name, len(own), generator))
    return Split(images, labels)


def _draw(name: str, count: int, generator: torch.Generator) -> torch.Tensor:
    def uniform(low: float, high: float, shape: tuple[int, ...] = (1, 1, 1)) -> torch.Tensor:
        return low + (high - low) * torch.rand(count, *shape, generator=generator)

    axis = torch.arange(32) - 15.5
    across, down = axis - uniform(-4, 4), axis[:, None] - uniform(-4, 4)
    radius, angle = uniform(6, 12), uniform(-0.45, 0.45)
    x = (across * angle.cos() + down * angle.sin()) / radius
    y = (down * angle.cos() - across * angle.sin()) / radius
    coverage = (0.5 - _distance(name, x, y) * radius).clamp(0, 1)

    blotches = F.interpolate(uniform(-22, 22, (3, 4, 4)), size=32, mode="bilinear")
    background = uniform(90, 150, (3, 1, 1)) + blotches
    contrast = uniform(-1, 1).sign() * uniform(30, 100, (3, 1, 1))
    noise = uniform(-28, 28, (1, 32, 32))
    return (background + coverage * contrast + noise).clamp(0, 255)


def _distance(name: str, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """Roughly the distance to the outline of a figure of radius 1: negative inside it."""
    match name:
        case "disc":
            return x.hypot(y) - 1
        case "square":
            return x.abs().maximum(y.abs()) - 0.88
        case "ring":
            return (_distance("disc", x, y) + 0.15).abs() - 0.15
        case "frame":
            return (_distance("square", x, y) + 0.15).abs() - 0.15
        case "plus":
            return (x.abs().minimum(y.abs()) - 0.2).maximum(_distance("disc", x, y))
        case "cross":
            return _distance("plus", (x + y) / math.sqrt(2), (x - y) / math.sqrt(2))
        case "rows":
            return (((y + 0.36) % 0.72 - 0.36).abs() - 0.17).maximum(_distance("square", x, y))
        case "columns":
            return _distance("rows", y, x)
        case "peak":
            return (y - 0.75).maximum(0.87 * x.abs() - 0.5 * y - 0.5)
        case "funnel":
            return _distance("peak", x, -y)
    raise ValueError(name)
