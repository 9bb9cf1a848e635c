"""Give each rank a device, and join the ranks in a process group, on any hardware.

    from accelerator import init_distributed

    device = init_distributed()  # alone, or under torchrun, srun or mpirun

This file needs only PyTorch 2.11 or newer, so you can copy it into a project of your own. It takes
three steps: ``find_place`` reads who this process is, ``decide`` gives it a device and a backend,
and ``join_group`` binds the device and connects. Only the names in ``__all__`` are public.
"""

import contextlib
import functools
import importlib
import itertools
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import time
import weakref
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from numbers import Real
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

__all__ = ["current_device", "init_distributed"]

# A generous guess at what a rank takes of a shared device before it has a model.
_BYTES_TO_SHARE = 1 << 30
# After this long, a rank says whom it is waiting for.
_PATIENCE_SECONDS = 30
_SCHEDULERS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")
LOOPBACK = ("127.0.0.1", "localhost")
# Keyed by group, because a program may destroy ours and make another by hand.
_devices: weakref.WeakKeyDictionary[object, torch.device] = weakref.WeakKeyDictionary()
# Where this job's groups meet, one after the other.
stores: Iterator["dist.Store"] | None = None


def init_distributed(
    device: str | torch.device | None = None, timeout: float | timedelta | None = None
) -> torch.device:
    """Bind this process to its device, create the default process group, and return the device.

    The rank and the world size come from the variables that ``torchrun``, ``srun`` or ``mpirun``
    set. With none of them, the group has one rank, except in a worker of ``mp.spawn``, which must
    set them itself. If the group exists already, it is kept.

    Args:
        device: A device type such as ``"cpu"``, which either works or is an error. The default is
            ``EVERYRANK_DEVICE`` if set, else the accelerator if there is one per rank (or any, with
            ``EVERYRANK_SHARE_DEVICES=1``), else the CPU. A process that gets the CPU by default
            sees no GPU afterwards. Accelerators that are counted but don't start are an error, and
            so are too few of them in a scheduler's job or across machines.
        timeout: How long a collective may wait, in seconds or as a ``timedelta``. The default is
            the backend's.
    """
    limit = as_timedelta(timeout)
    if dist.is_available() and dist.is_initialized():
        kept = current_device()
        if device is not None and decide(None, device).device.type != kept.type:
            raise RuntimeError(
                f"device={str(device)!r} was asked for, but the process group already exists, on "
                f"{kept}. Ask for it where the group is made, or call "
                "torch.distributed.destroy_process_group() first."
            )
        return kept
    place = find_place() or _alone()
    setup = decide(place, device)
    if setup.note and place.local_rank == 0:
        say_once(setup.note)
    store = fresh_store(place, limit)
    if place.world_size > 1:
        os.environ.update(setup.environ)
    if device is None:  # Who asks for a group on the CPU may have other plans for the GPU.
        os.environ.update(setup.mask)
    check_same_device(place, setup, store)
    return join_group(place, setup, store, limit)


def current_device() -> torch.device:
    """Return this rank's device.

    Outside a process group, this is the device that a lone process would get.
    """
    if not (dist.is_available() and dist.is_initialized()):
        kind = decide(None).device.type
    elif dist.group.WORLD in _devices:
        return _devices[dist.group.WORLD]
    else:  # The group was made by hand: follow its backend, and the program's binding.
        found = torch.accelerator.current_accelerator(check_available=True)
        backend = found and collective_backend(found.type)
        in_use = backend and f":{backend}" in dist.get_backend_config()
        kind = found.type if found and in_use else "cpu"
    if kind == "cpu":
        return torch.device("cpu")
    return torch.device(kind, torch.accelerator.current_device_index())


# Step 1: who this process is.


class Place(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    launcher: str = "torchrun"
    address: str | None = None
    port: int | None = None
    scheduled: bool = False
    """Whether this is a scheduler's job, whose log nobody may read for hours."""
    own_devices: bool = False
    """Whether Slurm hides the other ranks' devices, and numbers this one's from 0."""

    def variables(self) -> dict[str, str]:
        """Spell this place as torchrun does, which is where PyTorch and DeepSpeed look."""
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return dict(zip(names, map(str, self), strict=False))


ALONE = Place(rank=0, world_size=1, local_rank=0, local_size=1)


def find_place() -> Place | None:
    """Return this process's place, or None if no launcher started it as part of a job."""
    # torchrun comes first: it is often started by one of the others.
    place = _torchrun()
    if "TORCHELASTIC_RUN_ID" not in os.environ or place is None:
        native = _open_mpi() or _mpich() or _slurm()
        # init_distributed sets torchrun's variables, but the job is still srun's or mpirun's.
        if place is None or (native and native.variables() == place.variables()):
            place = native
    if place is None:
        return None
    for what, rank, size, names in (
        ("rank", place.rank, place.world_size, "RANK and WORLD_SIZE"),
        ("local rank", place.local_rank, place.local_size, "LOCAL_RANK and LOCAL_WORLD_SIZE"),
    ):
        if not 0 <= rank < size:
            raise ValueError(
                f"The environment makes this process {what} {rank} of {size}, which can't be. "
                f"Unset {names}, and let the launcher set them."
            )
    return place._replace(scheduled=in_scheduler())


def in_scheduler() -> bool:
    return any(name in os.environ for name in _SCHEDULERS)


def _alone() -> Place:
    if multiprocessing.parent_process() is not None:
        raise RuntimeError(
            "mp.spawn or multiprocessing started this process, and they don't say which rank it "
            "is, so each worker would train by itself. Start the script with torchrun instead. Or "
            "set these in each worker's os.environ first: RANK and LOCAL_RANK to its number, "
            "WORLD_SIZE and LOCAL_WORLD_SIZE to the number of workers, MASTER_ADDR to 127.0.0.1, "
            "and MASTER_PORT to a free port. For a job of its own, set RANK=0 and WORLD_SIZE=1."
        )
    return ALONE


def _number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name)
    if not text and default is not None:
        return default
    try:
        return int(text or "")
    except ValueError:
        raise ValueError(
            f"{name} must be a whole number, not {text!r}. Unset it, and let the launcher set it."
        ) from None


def _torchrun() -> Place | None:
    if not (os.environ.get("RANK") and os.environ.get("WORLD_SIZE")):
        return None
    local_rank = _number("LOCAL_RANK", 0)
    # LOCAL_SIZE is the deepspeed launcher's name for it.
    local_size = _number("LOCAL_WORLD_SIZE", _number("LOCAL_SIZE", local_rank + 1))
    return Place(_number("RANK"), _number("WORLD_SIZE"), local_rank, local_size)


def _open_mpi() -> Place | None:
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return None
    rank, size, local_rank, local_size = (
        _number(f"OMPI_COMM_WORLD_{name}") for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
    )
    address = "127.0.0.1" if local_size == size else None
    job = os.environ.get("PMIX_NAMESPACE") or os.environ.get("OMPI_MCA_ess_base_jobid", "")  # noqa: SIM112
    return Place(rank, size, local_rank, local_size, "mpirun", address, _port_for(job))


def _mpich() -> Place | None:
    """Intel MPI has the same names."""
    by_srun = "SLURM_STEP_ID" in os.environ and "MPI_LOCALNRANKS" not in os.environ  # --mpi=pmi2
    if "PMI_SIZE" not in os.environ or by_srun:
        return None
    rank, size = _number("PMI_RANK"), _number("PMI_SIZE")
    local_rank, local_size = _number("MPI_LOCALRANKID", 0), _number("MPI_LOCALNRANKS", 1)
    address = "127.0.0.1" if local_size == size else None
    # No variable names the job, so the port is PyTorch's usual one.
    return Place(rank, size, local_rank, local_size, "mpirun", address, 29500)


def _slurm() -> Place | None:
    # A batch script and an salloc shell inherit SLURM_NTASKS and SLURM_PROCID, yet no peer will
    # ever join them. Their pseudo-steps are numbered from 0xFFFFFFF0 up.
    size, step = _number("SLURM_STEP_NUM_TASKS", 1), _number("SLURM_STEP_ID", 0)
    if size < 2 or not 0 <= step < 0xFFFFFFF0 or _typed_at_a_prompt():
        return None
    counts = os.environ.get("SLURM_STEP_TASKS_PER_NODE", str(size))  # such as 4(x2),2
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    per_node = [int(tasks) for tasks, repeats in runs for _ in range(int(repeats or 1))]
    if not 0 <= (node := _number("SLURM_NODEID", 0)) < len(per_node):
        raise ValueError(
            f"SLURM_NODEID={node} is not one of the {len(per_node)} node(s) in "
            "SLURM_STEP_TASKS_PER_NODE. Unset both, and let srun set them."
        )
    local_rank, local_size = _number("SLURM_LOCALID"), per_node[node]
    one_each = (
        "SLURM_GPUS_PER_TASK" in os.environ
        or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", "")
        or os.environ.get("SLURM_NTASKS_PER_GPU") == "1"
        or _number("SLURM_GPUS_ON_NODE", 0) >= local_size
    )
    # Slurm may show a task all of the node's devices, or only its share. Seven of eight is neither.
    visible = torch.accelerator.device_count() if one_each else 0
    own_devices = 0 < visible < local_size and (
        local_size % visible == 0 or os.environ.get("SLURM_GPUS_PER_TASK") == str(visible)
    )
    nodes = os.environ.get("SLURM_STEP_NODELIST", "")  # such as gpu[03-05,09],login1
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
    address = "127.0.0.1" if len(per_node) == 1 else first or None
    port = _port_for(f"{os.environ.get('SLURM_JOB_ID')}.{step}")
    rank = _number("SLURM_PROCID")
    return Place(rank, size, local_rank, local_size, "srun", address, port, own_devices=own_devices)


def _typed_at_a_prompt() -> bool:
    """Say whether Slurm's task is the shell of ``srun --pty``, and this process a command in it.

    No variable tells: the tasks of an srun in that shell inherit them all. But only the shell reads
    from a terminal, and gives each of its commands a new process group.
    """
    task = _number("SLURM_TASK_PID", 0)
    return os.path.realpath(f"/proc/{task}/fd/0").startswith("/dev/pts/") and os.getpgrp() != task


def _port_for(job: str) -> int:
    """Derive a port that all ranks of a job agree on, below the kernel's ephemeral range."""
    return 15000 + zlib.crc32(job.encode()) % 14000


# Step 2: its device, its backend and its environment.


class Setup(NamedTuple):
    device: torch.device
    backend: str
    environ: dict[str, str]
    mask: dict[str, str]
    """Variables that hide the accelerator from a rank on the CPU. Even Adam would open it."""
    note: str | None = None
    """What to tell the user, if an accelerator was passed over or is shared."""


def decide(place: Place | None, requested: str | torch.device | None = None) -> Setup:
    """Decide what the rank at ``place`` runs on, or with None, a process that has no group."""
    if not dist.is_available():
        raise RuntimeError(
            "This build of PyTorch has no torch.distributed. Install an official build: "
            "https://pytorch.org/get-started/locally/"
        )
    origin = f"device={str(requested)!r}"
    if requested is None:
        requested = os.environ.get("EVERYRANK_DEVICE") or None
        origin = f"EVERYRANK_DEVICE={requested}"
    in_group, place = place is not None, place or ALONE
    needed = 1 if place.own_devices else place.local_size
    wanted = None if requested is None else _device_type(requested, origin, needed)

    # Counting doesn't start the driver, as is_available does. After that, no mask would work.
    built, count = torch.accelerator.current_accelerator(), torch.accelerator.device_count()
    kind = built.type if built else "cpu"
    vendors = [kind.upper(), "HIP"] if torch.version.hip else [kind.upper()]
    mask = {f"{vendor}_VISIBLE_DEVICES": "-1" for vendor in vendors if count}
    gloo = dist.get_default_backend_for_device("cpu")
    cpu = Setup(torch.device("cpu"), gloo, place.variables(), mask)
    if wanted == "cpu":
        return cpu

    backend, fix = collective_backend(kind), "Ask for 'cpu', or for nothing to use what is here."
    # Nobody watches a cluster's job start, and on the CPU it would waste its whole allocation.
    may_fall_back = not place.scheduled and place.local_size == place.world_size
    if wanted not in (None, kind):
        why = f"this build of PyTorch ({torch.__version__}) has no {wanted} accelerator"
    elif count and not backend and in_group and (place.world_size > 1 or not wanted):
        why = f"this build of PyTorch has no backend for collectives on {kind}"
        may_fall_back = True
    elif 0 < count < needed and not shares_devices():
        why = (
            f"{needed} ranks need a {kind} device each and this machine has {count}. "
            "To let ranks share a device, set EVERYRANK_SHARE_DEVICES=1"
        )
        fix = "Or use fewer ranks or more devices, or set EVERYRANK_DEVICE=cpu."
    elif count and not torch.accelerator.is_available():
        why = f"PyTorch counts {count} {kind} device(s) and can't start them"
        fix = f"To see why, call torch.{kind}.init(). To do without, set EVERYRANK_DEVICE=cpu."
        may_fall_back = False
    elif not count:
        if not wanted:
            return cpu
        why = f"PyTorch finds no {kind} device on this machine"
    elif kind == "cuda" and (unfit := _without_kernels(min(count, place.local_size))):
        why = (
            f"this build of PyTorch ({torch.__version__}) has no kernels for the {unfit}. Pick "
            "one for another version of CUDA at https://pytorch.org/get-started/locally/"
        )
        fix = "Or set EVERYRANK_DEVICE=cpu."
    else:
        own = Setup(torch.device(kind, place.local_rank % count), backend or gloo, cpu.environ, {})
        return own if needed <= count else _shared(own, place, count)
    if wanted:
        raise RuntimeError(f"{origin} was asked for, but {why}. {fix}")
    if not may_fall_back:
        raise RuntimeError(f"Rank {place.rank} gets no {kind} device, because {why}. {fix}")
    return cpu._replace(note=f"Using the CPU, because {why}.")


def shares_devices() -> bool:
    if (value := os.environ.get("EVERYRANK_SHARE_DEVICES", "")) not in ("", "0", "1"):
        raise ValueError(f"EVERYRANK_SHARE_DEVICES must be 1 or 0, not {value!r}.")
    return value == "1"


def _shared(setup: Setup, place: Place, count: int) -> Setup:
    describe = torch.get_device_module(setup.device).get_device_properties
    memory = min(describe(index).total_memory for index in range(count))
    if place.local_size > (most := memory // _BYTES_TO_SHARE * count):
        raise RuntimeError(
            f"{place.local_size} ranks can't share {count} {setup.device.type} device(s) of "
            f"{memory / 2**30:.1f} GiB: at 1 GiB each, there is room for {most}. Use fewer ranks, "
            "or unset EVERYRANK_SHARE_DEVICES to use the CPU."
        )
    # NCCL refuses two ranks on one device, unless it takes them for two machines' ranks.
    environ = setup.environ | {"NCCL_HOSTID": f"everyrank-{place.rank}", "NCCL_IB_DISABLE": "1"}
    if place.local_size == place.world_size:
        environ["NCCL_SOCKET_IFNAME"] = "lo"
    note = "Ranks share a device and talk through sockets. Results hold, but timings mean nothing."
    return setup._replace(environ=environ, note=note)


def _without_kernels(count: int) -> str | None:
    """Name one of the first NVIDIA GPUs that this build can't compute on, if there is one."""
    # A binary (sm) runs on later GPUs of its generation, and portable code on all later ones.
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for gpu in map(torch.cuda.get_device_properties, range(count if builds else 0)):
        if not any(
            (int(major), int(minor)) <= (gpu.major, gpu.minor)
            and (form == "compute" or int(major) == gpu.major)
            for form, major, minor in builds
        ):
            return gpu.name
    return None


def collective_backend(device_type: str) -> str | None:
    """Name the backend that runs collectives on such tensors, if this build has one."""
    try:
        backend = dist.get_default_backend_for_device(device_type)
    except ValueError:
        return None
    # MPS's default is Gloo, which can form a group there but can't reduce an MPS tensor.
    capable = device_type in dist.Backend.backend_capability.get(backend, [device_type])
    return backend if capable and dist.is_backend_available(backend) else None


def _device_type(requested: str | torch.device, origin: str, needed: int) -> str:
    try:
        device = torch.device(requested)
    except (RuntimeError, TypeError):
        raise ValueError(
            f"{origin} is not a device type. Use 'cpu', or an accelerator's type such as "
            "'cuda' (which ROCm builds use too), 'xpu' or 'mps'."
        ) from None
    if device.type != "cpu" and device.index is not None and (device.index or needed > 1):
        raise ValueError(
            f"{origin} names one device, but each rank takes the device of its local rank. "
            f"Ask for {device.type!r}, and select devices with the vendor's variable, "
            "such as CUDA_VISIBLE_DEVICES."
        )
    return device.type


@functools.cache
def say_once(message: str) -> None:
    print(f"everyrank: {message}", file=sys.stderr, flush=True)


# Step 3: bind, and connect.


def join_group(
    place: Place, setup: Setup, store: "dist.Store", timeout: timedelta | None = None
) -> torch.device:
    device, bound = setup.device, None
    if device.type != "cpu":
        # This comes first. Whatever touches the accelerator before it, the backend included,
        # opens a context on device 0, from every rank.
        torch.accelerator.set_device_index(device.index)
        bound = device if collective_backend(device.type) else None
    if bound and place.own_devices and place.rank == 0:
        say_once(
            "Slurm shows each task only its own GPU. If NCCL then fails, as with 'invalid device "
            "ordinal', add --gpu-bind=none to srun."
        )
    # DDP would import this later. Its default arguments would then hold on to our group, whose
    # threads would outlive destroy_process_group, and now and then abort the process as it exits.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group(
        setup.backend,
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
    return device


def check_same_device(place: Place, setup: Setup, store: "dist.Store") -> None:
    """Fail on every rank if machines chose differently: their backends would never meet."""
    kind = setup.device.type
    store.add(f"chose/{kind}", 1)
    if store.add("chosen", 1) == place.world_size:
        store.set("all chosen", "")
    store.wait(["all chosen"])
    if (alike := store.add(f"chose/{kind}", 0)) != place.world_size:
        raise RuntimeError(
            f"Rank {place.rank} chose {kind}, as only {alike} of the job's {place.world_size} "
            "ranks did. Give every rank an accelerator of the same type, or set "
            "EVERYRANK_DEVICE=cpu for all of them."
        )


def fresh_store(place: Place, timeout: timedelta | None = None) -> "dist.Store":
    """Return a part of the job's store that no earlier group has written to."""
    global stores
    if place.world_size == 1:
        if stores is None:
            _stay_on_loopback()
        if hasattr(dist, "HashStore"):
            return dist.HashStore()
        with tempfile.NamedTemporaryFile(delete=False) as file:  # Windows. The store deletes it.
            return dist.FileStore(file.name, 1)
    if stores is None:
        stores = _meet(place, timeout or dist.constants.default_pg_timeout)
    return next(stores)


def _stay_on_loopback() -> None:
    """Keep the backends off the network, unless an interface was chosen for them."""
    if interface := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


def _meet(place: Place, timeout: timedelta) -> Iterator["dist.Store"]:
    address = os.environ.get("MASTER_ADDR") or place.address
    port = _number("MASTER_PORT", place.port or 0)
    if not (address and 0 < port < 65536):
        raise RuntimeError(
            f"The environment makes this process rank {place.rank} of {place.world_size}, but "
            "doesn't say where rank 0 is. Set MASTER_ADDR and MASTER_PORT for every rank, or "
            "start the job with torchrun. To run alone, unset RANK and WORLD_SIZE."
        )
    os.environ.update(place.variables(), MASTER_ADDR=address, MASTER_PORT=str(port))
    parts = parts_of(open_store(place, address, port, timeout))
    roll: Any = next(parts)  # PyTorch's stubs lack append.
    roll.append("ranks", f"{place.rank} ")
    roll.add("count", 1)

    def who_is_missing() -> str:
        missing = sorted(set(range(place.world_size)) - set(map(int, roll.get("ranks").split())))
        return (
            f"Rank {place.rank} is at {address}:{port}, where rank(s) {missing} haven't come. They "
            "are slow to start, have failed, or have another MASTER_ADDR or MASTER_PORT."
        )

    _wait(lambda: roll.add("count", 0) >= place.world_size, timeout, who_is_missing)
    return parts


def open_store(place: Place, address: str, port: int, timeout: timedelta) -> "dist.Store":
    """Connect to the job's store. Rank 0 serves it, unless torchrun does."""
    # torchrun's store is up before its ranks are, but the script may have named another port.
    has_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    serves = place.rank == 0 and not (has_agent and answers(address, port))
    if private := place.local_size == place.world_size and address in LOOPBACK:
        _stay_on_loopback()
    listener = None
    if not serves:
        nobody = (
            f"Rank {place.rank} finds nobody at {address}:{port}. Rank 0 is slow to start or has "
            "failed, MASTER_ADDR is not its machine, or a firewall is in the way."
        )
        _wait(lambda: answers(address, port), timeout, lambda: nobody)
    elif private:  # Without a socket of ours, the store listens on every interface.
        with contextlib.suppress(OSError):  # TCPStore shares that port, or reports it as taken.
            listener = socket.create_server(("127.0.0.1", port), backlog=4096).detach()
    return dist.TCPStore(
        address,
        port,
        is_master=serves,
        timeout=timeout,
        multi_tenant=True,
        master_listen_fd=listener,
        use_libuv=uses_libuv(),
    )


def uses_libuv() -> bool:
    """PyTorch for Windows is built without it, and yet TCPStore asks for it by default."""
    return os.environ.get("USE_LIBUV", "0" if sys.platform == "win32" else "1") == "1"


def answers(address: str, port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((address, port), timeout=10):
        return True
    return False


def _wait(done: Callable[[], bool], timeout: timedelta, why: Callable[[], str]) -> None:
    began, said = time.monotonic(), False
    while not done():
        waited = time.monotonic() - began
        if waited > timeout.total_seconds():
            raise dist.DistStoreError(f"Gave up after {waited:.0f} s. {why()}")
        if waited > _PATIENCE_SECONDS and not said:
            say_once(f"Still waiting after {waited:.0f} s. {why()}")
            said = True
        time.sleep(min(0.01 + waited / 20, 0.5))


def parts_of(store: "dist.Store") -> Iterator["dist.Store"]:
    """A group that found an earlier one's addresses in its store would connect to closed ports."""
    run = os.environ.get("TORCHELASTIC_RUN_ID", "")  # Two jobs of one script may name one port.
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return (dist.PrefixStore(f"everyrank/{run}/{restart}/{n}", store) for n in itertools.count())


def as_timedelta(timeout: float | timedelta | None) -> timedelta | None:
    if timeout is None:
        return None
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, Real):
        raise TypeError(f"timeout must be a number of seconds or a timedelta, not {timeout!r}.")
    if not 0 < float(seconds) < 36500 * 86400:  # Backends count in 64 bits of nanoseconds.
        raise ValueError(
            f"timeout must be positive and finite (under a century), not {timeout!r}. "
            "For the default, pass None."
        )
    return timedelta(seconds=float(seconds))
