"""What the CIFAR trainer's engine needs of DDP and the optimizers, and PyTorch keeps private."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer


def hide_from_ddp(module: nn.Module, names: list[str]) -> None:
    """Keep a DDP that wraps ``module`` later from broadcasting or averaging these parameters."""
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)


def multiply_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """In place. On an accelerator it launches a few kernels, not one for each tensor."""
    torch._foreach_mul_(tensors, factor)


def divide_all(tensors: list[torch.Tensor], divisor: int) -> None:
    torch._foreach_div_(tensors, divisor)


def local_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer that holds this rank's state: ZeroRedundancyOptimizer keeps one inside."""
    return getattr(optimizer, "optim", optimizer)


def step_unless(overflow: torch.Tensor, optimizer: Optimizer) -> None:
    """Step if ``overflow`` is false. With fused Adam, the host does not wait to find out."""
    local = local_optimizer(optimizer)
    if isinstance(local, torch.optim.Adam) and local.defaults["fused"]:
        # As with GradScaler, the fused kernel reads the flag on the device.
        vars(local)["found_inf"] = overflow.float()
        optimizer.step()
        del vars(local)["found_inf"]
    elif not overflow:
        optimizer.step()


def stay_gathered_in_state_dict(module: nn.Module) -> None:
    """Keep ``state_dict()`` from resharding. FSDP2 adds the hooks that do at its first gather."""
    for each in module.modules():
        for key, hook in list(each._state_dict_pre_hooks.items()):
            if getattr(hook, "__name__", None) == "to_sharded_hook":
                del each._state_dict_pre_hooks[key]
