"""Labelled images in memory, whatever they were read from."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")


class DataError(ValueError):
    """Data that is missing, damaged or not CIFAR-10. The message names the file and the fix."""


class Split(NamedTuple):
    """``images``, uint8 of shape ``(N, 3, 32, 32)``, and their ``labels``, int64 of ``(N,)``."""

    images: torch.Tensor
    labels: torch.Tensor


@dataclass(frozen=True)
class Dataset:
    """A ``train`` and a ``test`` :class:`Split`, with the names of their ``classes``.

    ``name`` says which copy of the data this is, and ``generated`` whether it is made up.
    ``source`` is the archive or folder that it was read from.
    """

    train: Split
    test: Split
    name: str
    classes: tuple[str, ...] = CLASSES
    generated: bool = False
    source: str | None = None

    def with_transform(self, transform: Callable[[Image.Image], Any]) -> list[Any]:
        """The two splits as data sets like torchvision's, whose items are a PIL image, put through
        ``transform``, and its label."""
        return [_Transformed(split, self.classes, transform) for split in (self.train, self.test)]


class _Transformed(torch.utils.data.Dataset[tuple[Any, int]]):
    def __init__(
        self, split: Split, classes: tuple[str, ...], transform: Callable[[Image.Image], Any]
    ) -> None:
        self.pixels, self.labels = split.images.permute(0, 2, 3, 1).numpy(), split.labels.tolist()
        self.classes, self.transform = classes, transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def normalize(images: torch.Tensor) -> torch.Tensor:
    """Turn uint8 images into float32 with, for CIFAR-10, a mean near 0 and a deviation near 1."""
    return (images.float() - 120.0) / 64.0


def as_split(pixels: np.ndarray, labels: np.ndarray) -> Split:
    """Wrap ``(N, 32, 32, 3)`` pixels. They stay channels-last, which convolutions prefer."""
    images = torch.from_numpy(np.ascontiguousarray(pixels)).permute(0, 3, 1, 2)
    return Split(images, torch.from_numpy(labels.astype(np.int64)))


def is_complete(data: Dataset) -> bool:
    """Whether ``data`` has as many images as CIFAR-10."""
    return (len(data.train.labels), len(data.test.labels)) == (50_000, 10_000)


def digest(data: Dataset) -> str:
    """A hash of the images, their labels and their order, whatever file they came from."""
    hashed = hashlib.sha256()
    for images, labels in (data.train, data.test):
        hashed.update(images.permute(0, 2, 3, 1).contiguous().numpy().data)
        hashed.update(bytes(labels.tolist()))
    return hashed.hexdigest()[:12]
