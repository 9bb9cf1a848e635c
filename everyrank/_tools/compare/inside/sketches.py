"""Reduce tensors to a few numbers, so that no run keeps a copy of a model or a batch."""

import functools
import math
import sys
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from everyrank._tools.compare.records import FLOAT32, Rows, Sketch

# With 64 sums, an estimated length is off by about 9%.
_SUMS, _CHUNK = 64, 1 << 18


def is_split(tensor: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def eps_of(dtype: torch.dtype) -> float:
    """Even a script in float64 has the odd scalar in float32, so nothing counts as finer."""
    return max(torch.finfo(dtype).eps, FLOAT32) if dtype.is_floating_point else FLOAT32


@functools.cache
def _signs() -> Tensor:
    return torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], 2 * _CHUNK))


@torch.no_grad()
def sketch(tensor: Any, scale: float = 1.0) -> Sketch:
    """Of a sharded tensor, only this rank's part is summed, so no rank waits for another."""
    whole = _in_place(tensor) if is_split(tensor) else tensor.detach()
    whole = whole.to_dense() if whole.is_sparse else whole
    flat = (torch.view_as_real(whole) if whole.is_complex() else whole).reshape(-1)
    sums = torch.zeros(_SUMS, dtype=torch.float64, device="cpu")
    # One buffer for all the chunks: getting fresh memory can cost more than the arithmetic.
    rows = sums.new_empty(math.ceil(min(len(flat), _CHUNK) / _SUMS), _SUMS)
    for index, chunk in enumerate(flat.split(_CHUNK)):
        shift = index * 7919 % _CHUNK  # Equal chunks must not meet equal signs.
        signed, padding = rows.view(-1).tensor_split([len(chunk)])
        signed.copy_(chunk.cpu()).mul_(_signs()[shift : shift + len(chunk)])
        padding.zero_()
        sums += rows.sum(0)
    return zero_sketch(tensor)._replace(sums=(sums * scale).numpy().tobytes())


def zero_sketch(like: Any) -> Sketch:
    ranks = _sharers(like.device_mesh, like.placements) if is_split(like) else ()
    return Sketch(tuple(like.shape), eps_of(like.dtype), np.zeros(_SUMS).tobytes(), ranks)


def _in_place(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, with zeros for the rest."""
    part, mesh = tensor.to_local().cpu(), tensor.device_mesh
    for dim, size in enumerate(tensor.shape):
        if part.shape[dim] != size:
            whole = part.new_zeros(*part.shape[:dim], size, *part.shape[dim + 1 :])
            part = whole.index_copy_(dim, _held(mesh, tensor.placements, tensor.shape, dim), part)
    for number, placement in enumerate(tensor.placements):
        if placement.is_partial("avg"):
            part = part / mesh.size(number)
    return part


@functools.cache
def _held(mesh: Any, placements: tuple[Any, ...], shape: torch.Size, dim: int) -> Tensor:
    """Which indices along ``dim`` are this rank's? Have PyTorch deal them out, sending nothing."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    line = [size if each == dim else 1 for each, size in enumerate(shape)]
    along = [each if getattr(each, "dim", None) == dim else Replicate() for each in placements]
    indices = torch.arange(shape[dim], device="cpu").view(line)
    return distribute_tensor(indices, mesh, along, src_data_rank=None).to_local().flatten().cpu()


@functools.cache
def _sharers(mesh: Any, placements: tuple[Any, ...]) -> tuple[int, ...]:
    """This rank, and those that hold the other parts of its replica."""
    where = zip(mesh.get_coordinate(), placements, strict=True)
    replica = tuple(at if placement.is_replicate() else slice(None) for at, placement in where)
    return tuple(mesh.mesh[replica].flatten().tolist())


def rows_of(tensor: Any, *others: Any) -> Rows:
    """Runs pad a sample to different lengths, but its start, or else its end, stays the same."""
    local, *rest = (each.to_local() if is_split(each) else each for each in (tensor, *others))
    values = np.nan_to_num(local.detach().cpu().double().numpy(), posinf=0, neginf=0)
    length = values.shape[1] if values.ndim > 1 else 1
    cells = values.reshape(len(values), length, -1)
    places = cells @ np.random.default_rng(1).standard_normal(cells.shape[2])
    weights = np.random.default_rng(2).standard_normal(length)
    starts, ends = ((side * weights).cumsum(1) for side in (places, places[:, ::-1]))
    marks = {int(1.5**n) for n in range(int(math.log(length, 1.5)) + 1)}
    return Rows(
        len(values),
        length,
        (float(np.abs(values).sum()), float(np.vdot(values, values))),
        zlib.crc32(b"".join(sketch(each).sums for each in (local, *rest))),
        starts[:, -1].tobytes(),
        {mark: starts[:, mark - 1].tobytes() for mark in marks},
        {mark: ends[:, mark - 1].tobytes() for mark in marks},
    )
