"""What PyTorch keeps in C++, where a copy of Python's objects doesn't reach."""

import contextlib
import gc
import re
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

# C++ remembers the Python object of each operator, so these must go on handing out the same one.
OPERATOR_TABLES = (type(torch.ops), type(torch.ops.aten), type(torch.ops.aten.add))


def settings() -> dict[str, Any]:
    """Read every setting that has a getter, and the signs of what can't be undone."""
    from torch._dynamo.convert_frame import input_codes

    native: Any = torch._C
    found = {
        "accelerator": torch.cuda.is_initialized() or torch.xpu.is_initialized(),
        "autocast": [torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")],
        "compiled": len(input_codes.seen),
        "debug level": dist.get_debug_level(),
        "denormals": (torch.tensor(1e-39, dtype=torch.float32, device="cpu") * 1).item(),
        "dispatch keys": str(native._dispatch_tls_local_exclude_set()),
        "inference": torch.is_inference_mode_enabled(),
        "kernels": len(torch.library._impls),
        "modes": [native._len_torch_function_stack(), native._len_torch_dispatch_stack()],
        "operators": len(native._dispatch_get_all_op_names()),
        "profiler": torch.autograd._profiler_enabled(),
        "saved tensor hooks": native._autograd._top_saved_tensors_default_hooks(True),
        "unwaited": native._distributed_c10d._get_work_registry_size(),
    }
    names = set(dir(native))
    subjects = {match[1] for name in names if (match := re.fullmatch(r"_?set_(\w+)", name))}
    getters = {verb + each for each in subjects for verb in ("get_", "_get_", "is_", "_is_")}
    with warnings.catch_warnings(action="ignore"):
        for name in names & getters:
            with contextlib.suppress(TypeError, RuntimeError):  # It needs arguments, or a device.
                found[name] = repr(getattr(native, name)())
    return found


def forget_launch() -> None:
    """End the process groups, and drop what PyTorch derived from them or from a seed."""
    if dist.is_initialized():
        dist.destroy_process_group()
    torch._C._clear_DTensor_sharding_propagator_cache()
    for each in gc.get_objects():  # PyTorch 2.11 leaks a DTensor's mesh, which holds its groups.
        if type(each) is DeviceMesh:
            vars(each).get("_pg_registry", {}).clear()
    torch.set_default_dtype(torch.float32)
    torch.seed()
