"""Keep a tensor that is spread over the ranks from travelling as if it were whole.

Pickle would take this rank's piece, under the shape of the whole. Gathering it here would be a
collective that the other ranks may never join.
"""

from typing import Any

import torch


class ShardError(TypeError):
    advice = (
        "Gather it first, on every rank: a DTensor with .full_tensor(), and a model's or an "
        "optimizer's state with get_model_state_dict or get_optimizer_state_dict, from "
        "torch.distributed.checkpoint.state_dict, and options=StateDictOptions("
        "full_state_dict=True). For this rank's piece alone, use a DTensor's .to_local()."
    )


def reduce_distributed(obj: Any) -> Any:
    """Reduce one of PyTorch's distributed tensors to a plain one, or refuse. Ignore the rest."""
    if not issubclass(type(obj), torch.Tensor) or type(obj) in (torch.Tensor, torch.nn.Parameter):
        return None
    # By name, because importing these classes is slow.
    kinds = {kind.__name__ for kind in type(obj).__mro__}
    if "AsyncCollectiveTensor" in kinds:  # Until it is waited for, it holds anything.
        return _itself, (obj.wait(),)
    if "ShardedTensor" in kinds:
        raise ShardError("this rank holds only its own shards of it")
    if "DTensor" in kinds:
        mesh = obj.device_mesh
        spread = [each for dim, each in enumerate(obj.placements) if mesh.size(dim) > 1]
        if mesh.get_coordinate() is None or not all(each.is_replicate() for each in spread):
            raise ShardError(f"this rank holds only its part of it, placed as {obj.placements}")
        return _itself, (obj.detach().to_local().requires_grad_(obj.requires_grad),)
    return None


def _itself(tensor: torch.Tensor) -> torch.Tensor:
    return tensor
