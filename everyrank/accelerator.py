"""Give each rank a device, and join the ranks in a process group, on any hardware.

    from accelerator import init_distributed

    device = init_distributed()  # alone, or under torchrun, srun or mpirun

This file needs only PyTorch 2.11 or newer, so you can copy it into a project of your own.
"""

import contextlib
import importlib
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

__all__ = ["current_device", "init_distributed"]

_devices: weakref.WeakKeyDictionary[object, torch.device] = weakref.WeakKeyDictionary()


def init_distributed(
    device: str | torch.device | None = None, timeout: float | timedelta | None = None
) -> torch.device:
    """Bind this process to its device, create the default process group, and return the device.

    With no launcher, the group has one rank. If the group exists already, it is kept.

    Args:
        device: A device type such as ``"cpu"``, which either works or is an error. The default is
            ``EVERYRANK_DEVICE`` if set, else an accelerator if each rank has one, else the CPU.
        timeout: How long a rank may wait for others, in seconds or as a ``timedelta``.
    """
    if dist.is_initialized():
        if device and torch.device(device).type != (kept := current_device()).type:
            raise RuntimeError(f"The group already exists, on {kept}. Ask for {device} earlier.")
        return current_device()
    place = find_place() or alone()
    chosen, note = choose_device(place, device)
    if note and place.local_rank == 0:
        say(note)
    limit = as_timedelta(timeout)
    join_group(place, chosen, meet(place, chosen.type, limit), limit)
    return chosen


def current_device() -> torch.device:
    """Return this rank's device, or outside a group, the one that a lone process would get."""
    if not dist.is_initialized():
        return choose_device(Place(0, 1, 0, 1), None)[0]
    if dist.group.WORLD in _devices:
        return _devices[dist.group.WORLD]
    found = torch.accelerator.current_accelerator()  # The group was made by hand.
    in_use = found and f":{collective_backend(found.type)}" in dist.get_backend_config()
    if found and in_use and torch.accelerator.is_available():
        return torch.device(found.type, torch.accelerator.current_device_index())
    return torch.device("cpu")


# Step 1: who this process is. Each launcher says so in variables of its own.


class Place(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_size: int  # The number of ranks on this machine
    job: str = ""  # A name that the job's ranks share
    first_node: str = ""
    scheduled: bool = False  # Under Slurm, PBS or LSF, nobody may read the log for hours.

    def variables(self) -> dict[str, str]:
        """Spell this place as torchrun does, which is where PyTorch and DeepSpeed look."""
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return dict(zip(names, map(str, self), strict=False))


def find_place() -> Place | None:
    # torchrun comes first, since one of the others often starts it.
    if (place := from_torchrun() or from_mpirun() or from_srun()) is None:
        return None
    if not (0 <= place.rank < place.world_size and 0 <= place.local_rank < place.local_size):
        raise ValueError(f"No rank can have {place.variables()}. Let the launcher set those.")
    return place._replace(scheduled=in_scheduler())


def in_scheduler() -> bool:
    return any(name in os.environ for name in ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"))


def from_torchrun() -> Place | None:
    if not (os.environ.get("RANK") and os.environ.get("WORLD_SIZE")):
        return None
    local_rank = number("LOCAL_RANK", 0)
    local_size = number("LOCAL_WORLD_SIZE", number("LOCAL_SIZE", local_rank + 1))  # or deepspeed's
    return Place(number("RANK"), number("WORLD_SIZE"), local_rank, local_size)


def from_mpirun() -> Place | None:
    if "OMPI_COMM_WORLD_SIZE" in os.environ:  # Open MPI
        names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        rank, size, local_rank, local_size = (number(f"OMPI_COMM_WORLD_{name}") for name in names)
        return Place(rank, size, local_rank, local_size, os.environ.get("PMIX_NAMESPACE", ""))
    by_srun = "SLURM_STEP_ID" in os.environ and "MPI_LOCALNRANKS" not in os.environ
    if "PMI_SIZE" in os.environ and not by_srun:  # MPICH and Intel MPI
        local = number("MPI_LOCALRANKID", 0), number("MPI_LOCALNRANKS", 1)
        return Place(number("PMI_RANK"), number("PMI_SIZE"), *local)
    return None


def from_srun() -> Place | None:
    # Batch scripts and salloc's shells have such variables too, in steps from 0xFFFFFFF0 up.
    size, step = number("SLURM_STEP_NUM_TASKS", 1), number("SLURM_STEP_ID", 0)
    # So has a command in the shell of `srun --pty`. That task alone reads from a terminal.
    task = number("SLURM_TASK_PID", 0)
    typed = os.path.realpath(f"/proc/{task}/fd/0").startswith("/dev/pts/") and os.getpgrp() != task
    if size < 2 or not 0 <= step < 0xFFFFFFF0 or typed:
        return None
    counts = os.environ.get("SLURM_STEP_TASKS_PER_NODE", str(size))  # such as 4(x2),2
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    per_node = [int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1))]
    local_size = dict(enumerate(per_node)).get(number("SLURM_NODEID", 0), 0)
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")  # such as gpu[03-05,09],login1
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
    job = f"{os.environ.get('SLURM_JOB_ID')}.{step}"
    return Place(number("SLURM_PROCID"), size, number("SLURM_LOCALID"), local_size, job, first)


def alone() -> Place:
    if multiprocessing.parent_process() is not None:
        raise RuntimeError(
            "mp.spawn or multiprocessing started this process, and they don't say which rank it "
            "is, so each worker would train by itself. Start the script with torchrun instead. Or "
            "set these in each worker's os.environ first: RANK and LOCAL_RANK to its number, "
            "WORLD_SIZE and LOCAL_WORLD_SIZE to the number of workers, MASTER_ADDR to 127.0.0.1, "
            "and MASTER_PORT to a free port. For a job of its own, set RANK=0 and WORLD_SIZE=1."
        )
    return Place(0, 1, 0, 1, scheduled=in_scheduler())


def number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name) or str(default)
    if not re.fullmatch(r"-?\d+", text):
        raise ValueError(f"{name} must be a whole number, not {text!r}. Let the launcher set it.")
    return int(text)


# Step 2: its device, and with it a note for the user, if there is something to tell.


def choose_device(place: Place, asked: str | torch.device | None) -> tuple[torch.device, str]:
    asked = asked or os.environ.get("EVERYRANK_DEVICE")
    try:
        if asked and torch.device(asked).type == "cpu":
            return torch.device("cpu"), ""
    except (RuntimeError, TypeError):
        raise ValueError(f"{asked!r} is not a device type, as 'cpu' and 'cuda' are.") from None
    device, note = best_device(place, alone_asks=bool(asked) and place.world_size == 1)
    if asked and str(asked) not in (device.type, str(device)):
        raise RuntimeError(
            f"'{asked}' was asked for, by device= or EVERYRANK_DEVICE, but this rank would get "
            f"{device}. {note or 'There is no such device for it.'} Ask for that, or for nothing."
        )
    return device, f"Using the CPU. {note}" if note and device.type == "cpu" else note


def best_device(place: Place, alone_asks: bool) -> tuple[torch.device, str]:
    cpu, found = torch.device("cpu"), torch.accelerator.current_accelerator()
    if not found or not (count := torch.accelerator.device_count()):
        return cpu, ""
    if not (collective_backend(found.type) or alone_asks):
        return cpu, f"This PyTorch has no backend for collectives on {found.type}."
    note = ""
    if slurm_deals_out_devices(place, count):
        note = "Each task sees only its own GPU. If NCCL then fails, give srun --gpu-bind=none."
    elif count < place.local_size:
        why = f"{place.local_size} ranks need a {found.type} device each, and there are {count}."
        if place.scheduled or place.local_size < place.world_size:
            raise RuntimeError(f"{why} Use fewer ranks, or set EVERYRANK_DEVICE=cpu.")
        return cpu, why
    if not torch.accelerator.is_available():
        raise RuntimeError(
            f"PyTorch counts {count} {found.type} device(s) and can't start them. To see why, call "
            f"torch.{found.type}.init(). To do without, set EVERYRANK_DEVICE=cpu."
        )
    return torch.device(found.type, place.local_rank % count), note


def collective_backend(device_type: str) -> str | None:
    backend = dist.Backend.default_device_backend_map.get(device_type, "")
    # MPS's default is Gloo, which can form a group there but can't reduce an MPS tensor.
    capable = device_type in dist.Backend.backend_capability.get(backend, [device_type])
    return backend if backend and capable and dist.is_backend_available(backend) else None


def slurm_deals_out_devices(place: Place, count: int) -> bool:
    """Under --gpus-per-task and the like, a task sees only its share. Seven of eight is none."""
    if not place.scheduled or "TORCHELASTIC_RUN_ID" in os.environ or count >= place.local_size:
        return False
    one_each = (
        "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
        or os.environ.get("SLURM_NTASKS_PER_GPU") == "1"
        or number("SLURM_GPUS_ON_NODE", 0) >= place.local_size
    )
    is_a_share = place.local_size % count == 0
    return os.environ.get("SLURM_GPUS_PER_TASK") == str(count) or (one_each and is_a_share)


# Step 3: meet the other ranks at a store, which is a small key-value server. Bind, and connect.

PATIENCE_SECONDS = 30  # After this long, a rank says whom it is waiting for.
_kept: list["dist.Store"] = []  # Rank 0's server must not end while a peer still uses it.


def join_group(
    place: Place, device: torch.device, store: "dist.Store", timeout: timedelta | None = None
) -> None:
    bound = None
    if device.type != "cpu":  # This comes first, or every rank would open a context on device 0.
        torch.accelerator.set_device_index(device.index)
        bound = device if collective_backend(device.type) else None
    # If DDP imported this later, it would keep the group's threads alive, to abort at exit.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        store=store,
        rank=place.rank,
        world_size=place.world_size,
        timeout=timeout,
        device_id=bound,
    )
    # PyTorch makes a bound group's meshes by splitting it, whether or not the backend can.
    world: Any = dist.group.WORLD
    if bound and hasattr(world, "get_backend") and not world.get_backend(bound).supports_splitting:
        world.bound_device_id = None
    _devices[world] = device


def meet(place: Place, device_type: str, timeout: timedelta | None = None) -> "dist.Store":
    """Wait for every rank, and return a part of the store that no earlier group has used."""
    timeout = timeout or dist.constants.default_pg_timeout
    whole = open_store(place, timeout)
    store: Any = dist.PrefixStore(str(whole.add(f"visits of {place.rank}", 1)), whole)
    store.append("ranks", f"{place.rank} ")
    store.add(device_type, 1)
    store.add("count", 1)

    def why() -> str:
        missing = set(range(place.world_size)) - set(map(int, store.get("ranks").split()))
        return f"Rank(s) {sorted(missing)} are slow, have failed, or wait at another address."

    wait(place, lambda: store.add("count", 0) >= place.world_size, why, timeout)
    if (alike := store.add(device_type, 0)) < place.world_size:
        raise RuntimeError(
            f"Rank {place.rank} chose {device_type}, as only {alike} of {place.world_size} ranks "
            "did. Give all the same type of accelerator, or set EVERYRANK_DEVICE=cpu for all."
        )
    return store


def open_store(place: Place, timeout: timedelta) -> "dist.Store":
    if place.world_size == 1:
        stay_on_loopback()
        with tempfile.NamedTemporaryFile(delete=False) as file:  # The store deletes it.
            return dist.FileStore(file.name, 1)
    address, port = find_address(place)
    os.environ.update(place.variables(), MASTER_ADDR=address, MASTER_PORT=str(port))
    if private := place.local_size == place.world_size and address in ("127.0.0.1", "localhost"):
        stay_on_loopback()
    # Rank 0 serves the store, unless torchrun does. The script may have changed torchrun's port.
    by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    serves, listener = place.rank == 0 and not (by_torchrun and answers(address, port)), None
    if not serves:
        nobody = "Nobody is there: rank 0 is slow, has failed, or is behind a firewall."
        wait(place, lambda: answers(address, port), lambda: nobody, timeout)
    elif private:  # Without a socket of ours, the store would listen on every interface.
        with contextlib.suppress(OSError):  # TCPStore shares that port, or reports it as taken.
            listener = socket.create_server(("127.0.0.1", port), backlog=4096).detach()
    store = dist.TCPStore(
        address,
        port,
        is_master=serves,
        timeout=timeout,
        multi_tenant=True,
        master_listen_fd=listener,
        use_libuv=uses_libuv(),
    )
    _kept.append(store)
    attempt = [os.environ.get(f"TORCHELASTIC_{name}", "") for name in ("RUN_ID", "RESTART_COUNT")]
    return dist.PrefixStore("/".join(["everyrank", *attempt]), store)


def find_address(place: Place) -> tuple[str, int]:
    """Return where rank 0 is. By default, each job gets a port of its own."""
    default = "127.0.0.1" if place.local_size == place.world_size else place.first_node
    port = 15000 + zlib.crc32(place.job.encode()) % 14000 if place.job else 29500
    if not (address := os.environ.get("MASTER_ADDR") or default):
        raise RuntimeError(
            f"This is rank {place.rank} of {place.world_size}, and nothing says where rank 0 is. "
            "Set MASTER_ADDR and MASTER_PORT. To run alone, unset RANK and WORLD_SIZE."
        )
    return address, number("MASTER_PORT", port)


def stay_on_loopback() -> None:
    if interface := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


def uses_libuv() -> bool:
    """PyTorch for Windows is built without it, and yet TCPStore asks for it by default."""
    return os.environ.get("USE_LIBUV", "0" if sys.platform == "win32" else "1") == "1"


def answers(address: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((address, port), timeout=10):
        return True
    return False


def wait(place: Place, done: Callable[[], bool], why: Callable[[], str], limit: timedelta) -> None:
    began, said = time.monotonic(), False
    where = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
    while not done():
        waited = time.monotonic() - began
        if waited > limit.total_seconds():
            raise dist.DistStoreError(f"Rank {place.rank} gave up waiting at {where}. {why()}")
        if waited > PATIENCE_SECONDS and not said:
            say(f"Rank {place.rank} is still waiting at {where}. {why()}")
            said = True
        time.sleep(min(0.01 + waited / 20, 0.5))


def as_timedelta(timeout: float | timedelta | None) -> timedelta | None:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool | str):
        raise TypeError(f"timeout must be a number of seconds or a timedelta, not {timeout!r}.")
    if seconds is not None and not 0 < seconds < 3e9:  # Backends count 64 bits of nanoseconds.
        raise ValueError(f"timeout must be positive and finite, not {timeout!r}. Or pass None.")
    return None if seconds is None else timedelta(seconds=float(seconds))


def say(message: str) -> None:
    print(f"everyrank: {message}", file=sys.stderr, flush=True)
