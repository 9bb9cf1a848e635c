"""What ``--export`` writes, and the way back from that file to a model."""

import os
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ._archive import DamagedError, load_verified
from .data.dataset import DataError, normalize
from .recipes.lenet import LeNet, MoENet, MoEOptions
from .recipes.quick import BEST, FAST, Network

_VERSION = 1
_Weights = dict[str, torch.Tensor]


def as_export(weights: _Weights, experts: MoEOptions | None) -> _Weights:
    """Shapes don't show how experts are chosen. That goes where a state_dict keeps its versions."""
    if experts is None:
        return weights
    export: Any = OrderedDict(weights)
    routing = {"top_k": experts.top_k, "min_capacity": experts.min_capacity}
    export._metadata = {"everyrank": {"format_version": _VERSION, **routing}}
    return export


def load_model(
    path: str | os.PathLike[str], *, top_k: int | None = None
) -> tuple[nn.Module, Callable[[torch.Tensor], torch.Tensor]]:
    """Return the model that ``--export`` wrote, whatever the recipe, and its preprocessing.

    The model is on the CPU, in evaluation mode, and needs no process group. The function makes its
    input from uint8 images of shape ``(N, 3, 32, 32)``. ``top_k`` is the run's ``--top-k``, for an
    export with experts that doesn't record it. Any other file raises :class:`DataError`.
    """
    foreign = DataError(f"{path} is damaged, or was not written by --export: export the run again")
    try:
        weights = load_verified(os.path.expanduser(path))
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except DamagedError:
        raise foreign from None
    if not isinstance(weights, dict) or not all(map(torch.is_tensor, weights.values())):
        raise foreign
    with torch.random.fork_rng([]):  # Building a model draws weights, which the file's replace.
        for model in _candidates(weights, path, top_k):
            if _shapes(model.state_dict()) == _shapes(weights):
                model.load_state_dict(weights)
                return model.eval(), normalize
    raise foreign


def _shapes(weights: _Weights) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in weights.items()}


def _candidates(weights: _Weights, path: object, top_k: int | None) -> list[nn.Module]:
    gates = {
        int(found[1]): len(tensor)
        for name, tensor in weights.items()
        if (found := re.fullmatch(r"mixtures\.(\d+)\.gate\.weight", str(name)))
    }
    if not gates:
        sample = torch.zeros(1, 3, 32, 32)
        return [LeNet(), *(Network(sample, recipe.blocks) for recipe in (FAST, BEST))]
    counts = tuple(gates[layer] for layer in sorted(gates))
    routing = getattr(weights, "_metadata", {}).get("everyrank", {})
    if routing.get("format_version", _VERSION) > _VERSION:
        raise DataError(f"{path} is from a later everyrank: upgrade this one")
    top_k = routing.get("top_k", 1 if min(counts) == 1 else top_k)
    if top_k not in (1, 2):
        raise DataError(f"{path} doesn't record its run's --top-k: pass top_k=1 or top_k=2")
    options = MoEOptions(
        num_experts=counts,
        mlp_type="residual" if "mixtures.0.coefficient.weight" in weights else "standard",
        top_k=top_k,
        min_capacity=routing.get("min_capacity", 0),
    )
    return [MoENet(options, "torch")]
