"""Registers the device and its backend. ``import torch`` calls ``load``, through an entry point."""

import atexit
import contextlib
import json
import os
from datetime import timedelta

import _sim_native as native
import sim_device
import torch
import torch.distributed as dist


def load():
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", sim_device)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    _record_groups()
    if os.environ.get("SIM_NO_BACKEND") == "1":
        dist.Backend.default_device_backend_map["sim"] = "gloo"  # As for MPS.
        return
    dist.Backend.register_backend("simccl", _make_backend, devices=["sim"])
    # new_group calls this method of NCCL's on the ranks that it leaves out.
    torch._C._distributed_c10d.Backend.perform_nocolor_split = lambda self, device: None
    atexit.register(_let_queued_work_finish)


def _make_backend(store, rank, size, timeout):
    return native.simccl(dist.ProcessGroupGloo(store, rank, size, timeout), store)


def _record_groups():
    """Append a line to ``SIM_GROUPS`` for each default group, whoever makes it and on whatever."""
    set_default = dist.distributed_c10d._update_default_pg

    def set_and_record(group):
        set_default(group)
        if group is not None and group.rank() == 0 and (path := os.environ.get("SIM_GROUPS")):
            line = {"backend": dist.get_backend_config(), "size": group.size()}
            with open(path, "a") as file:
                file.write(json.dumps(line) + "\n")

    dist.distributed_c10d._update_default_pg = set_and_record


def _let_queued_work_finish():
    """Threads that are still in Gloo when the libraries unload may crash the process."""
    with contextlib.suppress(RuntimeError):
        native.finish_all(timedelta(seconds=2))
