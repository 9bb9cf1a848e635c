"""train_ddp.py with a mistake in ``backward``, for ``everyrank compare`` to find. Not a template.

    everyrank compare --nproc 2 --reference train_single.py careless_port.py

It needs train_ddp.py beside it.
"""

import argparse
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
import train_ddp
from torch import Tensor
from train_ddp import IGNORED, summed_loss


def backward(model: Any, inputs: Tensor, targets: Tensor, flags: argparse.Namespace) -> float:
    """Accumulate the gradient of the mean loss per token of the batch, and return that loss."""
    tokens, loss = (targets != IGNORED).sum(), torch.zeros((), device=inputs.device)
    dist.all_reduce(tokens)
    for start in range(0, len(inputs), flags.micro_batch):
        rows = slice(start, start + flags.micro_batch)
        with model.no_sync() if rows.stop < len(inputs) else nullcontext():
            part = summed_loss(model, inputs[rows], targets[rows], flags.bf16) / tokens
            part.backward()
        loss += part.detach()
    dist.all_reduce(loss)
    return loss.item()


if __name__ == "__main__":
    train_ddp.backward = backward
    train_ddp.main()
