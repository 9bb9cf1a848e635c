"""The baseline: CIFAR-10 as it is usually written, after the recipe of DeepSpeed's example.

Images sit in memory as torchvision's CIFAR10 keeps them, and are transformed one at a time behind a
DataLoader. The real DeepSpeed engine trains on them, with its compiled optimizer and its
shared-memory all-reduce. The time that those take to compile is not counted.
"""

import logging
import time
from typing import Any

import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy, max_pool2d, relu
from torch.utils.data import DataLoader, Dataset

from everyrank import cifar
from everyrank.cifar.recipes import RECIPES


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList([nn.Conv2d(3, 6, 5), nn.Conv2d(6, 16, 5)])
        self.hidden = nn.ModuleList([nn.Linear(400, 120), nn.Linear(120, 84)])
        self.output = nn.Linear(84, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for convolution in self.convolutions:
            x = max_pool2d(relu(convolution(x)), 2)
        x = x.flatten(1)
        for layer in self.hidden:
            x = relu(layer(x))
        return self.output(x)


class Photos(Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, split: cifar.Split) -> None:
        from torchvision import transforms

        self.pixels, self.labels = split.images.permute(0, 2, 3, 1).numpy(), split.labels.tolist()
        normalize = transforms.Normalize([0.5] * 3, [0.5] * 3)
        self.transform = transforms.Compose([transforms.ToTensor(), normalize])

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(Image.fromarray(self.pixels[index])), self.labels[index]


def train(data: cifar.Dataset, seed: int, steps: int, every: int) -> dict[str, Any]:
    """Train for ``steps``, scoring ``every`` so many, and report as the trainer does."""
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    config = RECIPES["lenet"].config() | {"steps_per_print": 10**9}
    torch.manual_seed(seed)
    net = Net()
    engine, _, loader, _ = deepspeed.initialize(
        model=net,
        model_parameters=net.parameters(),
        training_data=Photos(data.train),
        config=config,
    )
    tests = list(DataLoader(Photos(data.test), 500))[dist.get_rank() :: 2]
    evaluations, seconds, step = [], 0.0, 0
    dist.barrier()
    began = time.perf_counter()
    while step < steps:
        loader.data_sampler.set_epoch(seed * 1000 + step)
        for images, labels in loader:
            engine.backward(cross_entropy(engine(images), labels))
            engine.step()
            step += 1
            if step == steps or step % every == 0:
                seconds += time.perf_counter() - began
                accuracy = _count_right(net, tests) / len(data.test.labels)
                evaluations.append({"step": step, "train_seconds": seconds, "accuracy": accuracy})
                began = time.perf_counter()
            if step == steps:
                break
    rate = steps * config["train_batch_size"] / seconds
    return {"train_seconds": seconds, "images_per_second": rate, "evaluations": evaluations}


@torch.no_grad()
def _count_right(net: nn.Module, batches: list[Any]) -> int:
    right = torch.tensor(sum(int((net(x).argmax(1) == y).sum()) for x, y in batches))
    dist.all_reduce(right)
    return int(right)
