"""Refuse a PyTorch that is too old, and give one that is merely older today's names.

Lessons teach the current API and carry no version checks. Nothing that exists is replaced, except
to accept a new keyword.
"""

import contextvars
import functools
import inspect
import re
import sys
from collections.abc import Callable
from typing import IO, Any

from everyrank._base.errors import working_folder

OLDEST = (2, 11)
_OBJECT_COLLECTIVES = (
    "all_gather_object",
    "broadcast_object_list",
    "gather_object",
    "recv_object_list",
    "scatter_object_list",
    "send_object_list",
)
_weights_only = contextvars.ContextVar("weights_only", default=False)


class OldTorchError(ImportError):
    """The installed PyTorch is older than the course supports."""


def too_old(version: str) -> str | None:
    """Say what to do about this version of PyTorch, if it won't do."""
    if tuple(map(int, re.findall(r"\d+", version)[:2])) >= OLDEST:
        return None
    oldest = ".".join(map(str, OLDEST))
    return (
        f"everyrank needs PyTorch {oldest} or newer, but this is {version}. Run `pip install "
        f'--upgrade "torch>={oldest}"`, or pick a build at https://pytorch.org/get-started/locally/'
    )


@functools.cache
def prepare_torch() -> None:
    if "torch" not in sys.modules:
        working_folder()  # Without one, MKL ends the process and blames PyTorch's library.
    import torch
    import torch.distributed as dist

    if message := too_old(torch.__version__):
        raise OldTorchError(message)
    if not dist.is_available():
        return
    if not hasattr(dist, "all_gather_single"):
        _supply_single_names()
    if not _takes(torch.nn.parallel.DistributedDataParallel.__init__, "forward_sync_buffers"):
        _supply_forward_sync_buffers()
    if not _takes(dist.send_object_list, "weights_only"):
        _supply_weights_only()


def _takes(function: Callable[..., Any], keyword: str) -> bool:
    return keyword in inspect.signature(function).parameters


def _supply_single_names() -> None:
    import torch.distributed as dist
    import torch.distributed._functional_collectives as functional

    for module, new, old in (
        (dist, "all_gather_single", "all_gather_into_tensor"),
        (dist, "reduce_scatter_single", "reduce_scatter_tensor"),
        (functional, "all_gather_single", "all_gather_tensor"),
        (functional, "reduce_scatter_single", "reduce_scatter_tensor"),
    ):
        vars(module).setdefault(new, getattr(module, old))


def _supply_forward_sync_buffers() -> None:
    from torch.nn.parallel import DistributedDataParallel

    original = DistributedDataParallel.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, forward_sync_buffers: bool | None = None, **rest: Any) -> None:
        original(self, *args, **rest)
        # Set afterwards: unlike the old keyword, the new one leaves the first broadcast on.
        if forward_sync_buffers is not None:
            self.broadcast_buffers = forward_sync_buffers

    DistributedDataParallel.__init__ = init  # type: ignore[method-assign]


def _supply_weights_only() -> None:
    import torch
    import torch.distributed as dist

    class Restricted:
        def __init__(self, file: IO[bytes]) -> None:
            self.dump = lambda value: torch.save(value, file)
            self.load = lambda: torch.load(file, weights_only=True)

    def switchable(plain: Callable[..., Any]) -> Callable[..., Any]:
        return lambda file: Restricted(file) if _weights_only.get() else plain(file)

    def with_keyword(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def collective(*args: Any, weights_only: bool = False, **rest: Any) -> Any:
            token = _weights_only.set(weights_only)
            try:
                return original(*args, **rest)
            finally:
                _weights_only.reset(token)

        return collective

    c10d = dist.distributed_c10d
    for name in ("_pickler", "_unpickler"):
        setattr(c10d, name, switchable(getattr(c10d, name)))
    for name in _OBJECT_COLLECTIVES:
        wrapped = with_keyword(getattr(c10d, name))
        for module in (dist, c10d):  # Both, so that pickle still finds the function by its name.
            setattr(module, name, wrapped)
