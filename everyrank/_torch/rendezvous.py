"""Step in where ``init_process_group`` connects to the job's TCP store."""

import importlib
from collections.abc import Callable
from typing import Any

from everyrank._base.imports import wrap

# In torch.distributed, a function of the same name hides the module.
_module: Any = importlib.import_module("torch.distributed.rendezvous")


def around_connecting(around: Callable[..., Any]) -> None:
    """It gets the original, then the host, port, rank, world size, timeout and ``use_libuv``."""
    wrap(_module, "_create_c10d_store", around)


def expects_launchers_store(host: str, port: int) -> bool:
    """Whether every rank will be a client, because PyTorch takes this for torchrun's address."""
    if hasattr(_module, "_agent_store_serves"):  # PyTorch 2.11 takes any address for it.
        return bool(_module._agent_store_serves(host, port))
    return bool(_module._torchelastic_use_agent_store())
