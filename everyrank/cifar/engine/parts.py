"""Refuse a ``state_dict()`` that would pass this rank's part off as the whole model."""

from contextvars import ContextVar
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from .experts import is_divided

_wanted = ContextVar("a part is wanted", default=False)


def refuse_parts(model: nn.Module, sharded: bool) -> None:
    """Guard each submodule, since a user may save any one of them."""
    for module in model.modules():
        if sharded or is_divided(module):
            module.register_state_dict_post_hook(_check)


def own_part(model: nn.Module, keep_vars: bool = False) -> dict[str, Any]:
    """The ``state_dict`` as this rank has it, for code that goes on to gather the rest."""
    token = _wanted.set(True)
    try:
        return model.state_dict(keep_vars=keep_vars)
    finally:
        _wanted.reset(token)


def _check(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    if _wanted.get():
        return
    if is_divided(module):
        lacks = f"only its own experts of {prefix.rstrip('.') or 'this layer'}"
    elif names := [name for name, p in module.named_parameters(recurse=False) if _is_slice(p)]:
        lacks = f"only a slice of {prefix}{names[0]}"
    else:
        return
    raise RuntimeError(
        f"state_dict() would not be the whole model: this rank holds {lacks}. Call "
        "engine.save_16bit_model(folder) for the weights, or engine.save_checkpoint(folder) for "
        "the whole run, on every rank"
    )


def _is_slice(parameter: nn.Parameter) -> bool:
    # DeepSpeed's stage 3 empties a parameter, and keeps its size beside it.
    return isinstance(parameter, DTensor) or parameter.numel() < getattr(parameter, "ds_numel", 0)
