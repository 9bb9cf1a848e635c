"""What PyTorch's own files and functions are for. Asking does not import torch."""

import functools
import os
import re
from collections.abc import Iterable
from importlib.util import find_spec
from types import FrameType
from typing import Any

DDP_BACKWARD = "DDP's backward pass"
DDP_FORWARD = "DDP's forward pass"
DDP_BUFFERS = "DDP's forward pass to share buffers"
DDP_CONSTRUCTOR = "DDP's constructor"
FSDP, DTENSOR, STATE_DICT = "FSDP", "DTensor", "the gathering of a state dict"
RECOMPUTATION = "activation checkpointing, in the backward pass"

PARTS = {
    "distributed/algorithms/ddp_comm_hooks/": DDP_BACKWARD,
    "distributed/algorithms/join": "Join",
    "distributed/checkpoint/state_dict.py": STATE_DICT,
    "distributed/checkpoint/": "Distributed Checkpoint",
    "distributed/device_mesh": "DeviceMesh",
    "distributed/fsdp/": FSDP,
    "distributed/optim/": "ZeroRedundancyOptimizer",
    "distributed/pipelining/": "a pipeline schedule",
    "distributed/tensor/": DTENSOR,
}
_FSDP2 = "distributed/fsdp/_fully_shard/"
DDP_METHODS = {"__init__": DDP_CONSTRUCTOR, "forward": DDP_FORWARD, "_sync_buffers": DDP_BUFFERS}
# DDP waits in C++, where no hook sees it. The thread's last Python frame is then in one of these.
WAITS_IN_CPP = ("autograd/graph.py", "nn/parallel/distributed.py", "distributed/utils.py")
# The threads that these start serve the others: they pin memory, or collect compiled kernels.
HELPER_THREADS = ("torch.utils.data", "torch._inductor")
# What ranks import late, and slowly. An optimizer's first step pulls in much of torch._dynamo.
LAZY_IMPORTS = (
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.testing._comparison",
    "torch.utils.serialization",
)


@functools.cache
def torch_path(file: str) -> str:
    """Return the path within the torch package, or "" for a file outside it."""
    root = os.path.dirname(getattr(find_spec("torch"), "origin", "")) + os.sep
    return file[len(root) :].replace(os.sep, "/") if file.startswith(root) else ""


@functools.cache
def role(file: str, name: str) -> tuple[str | None, str | None]:
    """Return which function of ``torch.distributed`` this is, or which part of PyTorch it is in."""
    path = torch_path(file)
    if path == "distributed/distributed_c10d.py":
        return None if name.startswith("_") else name, None
    if path == "utils/checkpoint.py":
        return None, RECOMPUTATION if name in ("recompute_fn", "backward") else None
    if path == "nn/parallel/distributed.py":
        return None, DDP_METHODS.get(name)
    return None, next((part for prefix, part in PARTS.items() if path.startswith(prefix)), None)


def is_in(frame: FrameType, path: str, name: str) -> bool:
    return frame.f_code.co_name == name and torch_path(frame.f_code.co_filename) == path


def fsdp_unit(frames: Iterable[FrameType]) -> str | None:
    """Name the module whose parameters FSDP2 is gathering."""
    for frame in frames:
        if is_in(frame, _FSDP2 + "_fsdp_param_group.py", "unshard"):
            return frame.f_locals["self"]._module_fqn or None
    return None


def fsdp_without_gradient(frames: Iterable[FrameType]) -> list[str]:
    """Name the trainable parameters that FSDP2 leaves out of the reduction that it is making."""
    reduced: set[int] = set()
    for frame in frames:
        if is_in(frame, _FSDP2 + "_fsdp_collectives.py", "foreach_reduce"):
            reduced = set(map(id, frame.f_locals["fsdp_params"]))
        elif reduced and is_in(frame, _FSDP2 + "_fsdp_param_group.py", "post_backward"):
            return [
                str(parameter._param_fqn)
                for parameter in frame.f_locals["self"].fsdp_params
                if id(parameter) not in reduced and parameter.sharded_param.requires_grad
            ]
    return []


def joins_a_group(frame: FrameType) -> bool:
    return is_in(frame, "distributed/distributed_c10d.py", "init_process_group")


def ddps_being_built(frames: Iterable[FrameType]) -> list[Any]:
    built = (frame for frame in frames if is_in(frame, "nn/parallel/distributed.py", "__init__"))
    return [frame.f_locals["self"] for frame in built]


def without_gradient(ddp: Any) -> list[str]:
    """Name what DDP's reducer still waits for. This blocks while a thread is inside DDP."""
    try:
        if hasattr(ddp, "reducer"):  # Its constructor may have failed.
            ddp._check_reducer_finalized()
    except RuntimeError as error:  # Its message is the only place that has them.
        if found := re.search(r"did not receive grad for rank \d+: ([\d ]+)", str(error)):
            names = [
                name
                for name, parameter in ddp.module.named_parameters()
                if parameter.requires_grad and name not in ddp.parameters_to_ignore
            ]
            missing = set(map(int, found[1].split()))
            return [name for index, name in enumerate(names) if index in missing]
    return []


def runs_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"


def is_dispatching(frame: FrameType) -> bool:
    """Whether this frame only passes an operator on."""
    passing = ("_ops.py", "_compile.py", "_dynamo/", "utils/_", "_subclasses/")
    return torch_path(frame.f_code.co_filename).startswith(passing)
