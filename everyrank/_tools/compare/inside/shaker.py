"""Imitate the rounding of another order of sums, to measure how far rounding can move a run."""

from typing import Any

import torch
from torch import Tensor

from everyrank._tools.compare.inside.sketches import is_split


class Shaker:
    def __init__(self, size: float) -> None:
        self.size, self.generator = size, torch.Generator().manual_seed(0)

    def shaken(self, tensor: Tensor) -> Tensor:
        """The noise is a constant to autograd, so nothing more is saved for the backward pass."""
        if tensor.is_sparse or not tensor.is_floating_point():
            return tensor
        with torch.no_grad():
            noise: Any = tensor.clone()
            local = noise.to_local() if is_split(noise) else noise
            draws = torch.rand(local.shape, generator=self.generator, device="cpu")
            local.mul_(draws.sub_(0.5).mul_(self.size).to(local.device)).nan_to_num_(0, 0, 0)
        return tensor + noise

    def output(self, output: Any) -> Any:
        if type(output) is tuple and output:
            return self.output(output[0]), *output[1:]
        if not isinstance(output, Tensor):
            return output
        if output.requires_grad:
            output = self.shaken(output)
            output.register_hook(
                lambda gradient: None if gradient is None else self.shaken(gradient)
            )
            return output
        return self.shaken(output)
