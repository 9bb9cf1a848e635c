"""Train on CIFAR-10 with DeepSpeed, and score each class. The first run downloads the images.

torchrun --standalone --nproc-per-node 2 cifar_deepspeed.py
"""

import logging
import math
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from cifar_data import load, parse_flags, say

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed


def main() -> None:
    args = parse_flags(epochs=5, config=Path(__file__).with_name("cifar_deepspeed.json"))
    train_set, test_set = load(args.data)  # Before the group, which a long download would time out
    device = init_distributed()  # Binds this rank's device, and only then makes the group
    name, initialize = find_engine(device)

    model = make_model()
    engine, _, loader, _ = initialize(
        model=model,
        model_parameters=model.parameters(),
        training_data=train_set,
        config=args.config,
    )
    train(engine, loader, args.epochs, args.log_interval, args.max_steps)
    if not args.max_steps:
        counts = evaluate(engine, test_set, input_type(engine))
        right, seen = counts.diagonal().tolist(), counts.sum(dim=1).tolist()
        say(f"accuracy: {sum(right) / sum(seen):.1%} of {sum(seen):,} images, trained by {name}")
        for label, kind in enumerate(test_set.classes):
            say(f"{kind:>12} {right[label] / seen[label]:.1%}")
    dist.barrier()  # So that no rank exits while the backend is still at work


def make_model() -> nn.Module:
    torch.manual_seed(0)
    first = [nn.Conv2d(3, 6, 5), nn.MaxPool2d(2), nn.ReLU()]
    second = [nn.Conv2d(6, 16, 5), nn.MaxPool2d(2), nn.ReLU()]
    head = [nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)]
    return nn.Sequential(*first, *second, nn.Flatten(), *head)


def train(
    engine: Any, loader: Any, epochs: int, log_interval: int = 0, max_steps: int | None = None
) -> torch.Tensor:
    """Return this rank's loss on each micro-batch."""
    losses, window = [], log_interval * engine.gradient_accumulation_steps()
    for epoch in range(epochs):
        loader.data_sampler.set_epoch(epoch)  # Without this, every epoch has the same order.
        for x, y in loader:
            x, y = x.to(engine.device, input_type(engine)), y.to(engine.device)
            loss = F.cross_entropy(engine(x).float(), y)
            engine.backward(loss)
            engine.step()  # After every micro-batch: the engine knows when to update.

            losses.append(loss.detach())
            if window and len(losses) % window == 0:
                mean = torch.stack(losses[-window:]).mean()
                dist.all_reduce(mean, op=dist.ReduceOp.AVG)
                say(f"step {engine.global_steps}: loss {mean:.3f}")
            if engine.global_steps == max_steps:
                return torch.stack(losses)
    return torch.stack(losses)


def input_type(engine: Any) -> torch.dtype:
    """DeepSpeed converts the model to 16 bits if the config says so, but not its inputs."""
    if engine.fp16_enabled():
        return torch.float16
    return torch.bfloat16 if engine.bfloat16_enabled() else torch.float32


@torch.no_grad()
def evaluate(model: nn.Module, images: Any, dtype: torch.dtype) -> torch.Tensor:
    """Count every image once, in a row for its class and a column for the model's answer."""
    model.eval()
    device, ranks = next(model.parameters()).device, dist.get_world_size()
    mine = torch.arange(dist.get_rank(), len(images), ranks)
    # Equally many batches on every rank, since at ZeRO stage 3 a forward pass communicates.
    batches = [part.tolist() for part in mine.tensor_split(math.ceil(len(images) / ranks / 250))]
    counts = torch.zeros(100, dtype=torch.int64, device=device)
    for x, y in DataLoader(images, batch_sampler=batches):
        answers = model(x.to(device, dtype)).argmax(dim=1)
        counts += torch.bincount(10 * y.to(device) + answers, minlength=100)
    dist.all_reduce(counts)
    return counts.view(10, 10)


def find_engine(device: torch.device) -> tuple[str, Callable[..., Any]]:
    os.environ["DS_ACCELERATOR"] = device.type  # Or DeepSpeed would choose a device for itself.
    if device.type != "cpu" or "LOCAL_RANK" not in os.environ:
        os.environ["LOCAL_RANK"] = str(device.index or 0)  # It takes this for the device's index.
    try:
        import deepspeed
    except (ImportError, ValueError) as error:  # It is missing, or doesn't know this device.
        from everyrank.cifar import initialize

        say(f"Using everyrank's engine in place of DeepSpeed: {error}", file=sys.stderr)
        return "everyrank's engine", initialize
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would need a compiler.
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r".*(_tensor` is deprecated|'pin_memory')")  # Its own calls
    return f"DeepSpeed {deepspeed.__version__}", deepspeed.initialize


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
