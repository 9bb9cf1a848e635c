"""Mistakes that show in one rank's call alone, and that the backend lets through in silence."""

import torch

from everyrank._torch.c10d import Call

_INTO_A_LIST = ("all_gather", "gather", "all_to_all")


def find_pitfall(call: Call) -> str | None:
    if call.in_memory_order:
        return next(filter(None, (_gaps(call.name, tensor) for tensor in call.alike)), None)
    if len(call.outputs) > 1 and call.name in _INTO_A_LIST:
        slots = [t.data_ptr() for t in call.outputs if t.layout == torch.strided and t.numel()]
        if len(set(slots)) < len(slots):
            return (
                f"The slots of the list given to {call.name} share their storage, so all end up "
                "with one rank's data. `[tensor] * n` repeats one tensor: make each in a loop, as "
                "in `[torch.empty_like(x) for _ in range(n)]`."
            )
    return None


def layout_of(call: Call) -> str | None:
    """Describe an unusual order in memory. It does no harm if all ranks have the same."""
    if call.in_memory_order and not _is_plain(tensor := call.alike[0]):
        order = [dim for dim in _by_stride(tensor) if tensor.shape[dim] > 1]
        if order != sorted(order):
            return f"stored with its dimensions in the order {order}"
    return None


def _gaps(name: str, tensor: torch.Tensor) -> str | None:
    """NCCL refuses a tensor with gaps. Gloo works on the gaps too."""
    if _is_plain(tensor) or not tensor.is_cpu or tensor.permute(_by_stride(tensor)).is_contiguous():
        return None
    return (
        f"The tensor given to {name} is not contiguous: it has shape {list(tensor.shape)} and "
        f"strides {list(tensor.stride())}. Gloo gives wrong results for it, and overwrites its "
        "neighbours. Pass a copy made with .contiguous(), and copy the result back."
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.layout != torch.strided or tensor.is_contiguous()


def _by_stride(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
