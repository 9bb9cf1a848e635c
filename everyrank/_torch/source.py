"""What PyTorch's own files and functions are for. Asking does not import torch."""

import functools
import os
from importlib.util import find_spec
from types import FrameType

DDP_BACKWARD = "DDP's backward pass"
DDP_FORWARD = "DDP's forward pass"
DDP_BUFFERS = "DDP's forward pass to share buffers"
DDP_CONSTRUCTOR = "DDP's constructor"
FSDP, DTENSOR, STATE_DICT = "FSDP", "DTensor", "the gathering of a state dict"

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
DDP_METHODS = {"__init__": DDP_CONSTRUCTOR, "forward": DDP_FORWARD, "_sync_buffers": DDP_BUFFERS}
# DDP waits in C++, where no hook sees it. The thread's last Python frame is then in one of these.
WAITS_IN_CPP = ("autograd/graph.py", "nn/parallel/distributed.py", "distributed/utils.py")
# What ranks import late, and slowly. An optimizer's first step pulls in much of torch._dynamo.
LAZY_IMPORTS = (
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "torch.testing._comparison",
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
    if path == "nn/parallel/distributed.py":
        return None, DDP_METHODS.get(name)
    return None, next((part for prefix, part in PARTS.items() if path.startswith(prefix)), None)


def runs_backward(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_engine_run_backward"
