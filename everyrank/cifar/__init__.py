"""DeepSpeed-style CIFAR-10 training on PyTorch's own parts, or on DeepSpeed itself.

    python -m everyrank.cifar --download --nproc 2
    torchrun --nproc-per-node 2 -m everyrank.cifar --data cifar-10-python.tar.gz

The names below are the parts of that trainer which lessons and programs use. All else is private.
"""

# Asking for this name refuses an old PyTorch, before anything trips on it.
from everyrank import init_distributed  # noqa: F401

from ._export import load_model
from .data import lesson_data, load_cifar10
from .data.dataset import DataError, Dataset, Split, normalize
from .engine import Engine, initialize
from .engine.config import ConfigError
from .recipes.lenet import LeNet

__all__ = [
    "ConfigError",
    "DataError",
    "Dataset",
    "Engine",
    "LeNet",
    "Split",
    "initialize",
    "lesson_data",
    "load_cifar10",
    "load_model",
    "normalize",
]
