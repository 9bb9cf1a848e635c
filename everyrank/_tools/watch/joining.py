"""Speak up for ranks that were started together, and don't meet."""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from datetime import timedelta

import torch.distributed as dist

from everyrank._guard.settings import inherited
from everyrank._hangs.wording import fill
from everyrank._torch import rendezvous, source
from everyrank._trace import hooks
from everyrank._trace.call_log import CallLog
from everyrank._trace.sites import THREAD_NAME, other_threads, stack_of
from everyrank.accelerator import find_place

# A rank's own children inherit its launcher's variables, and this says that they are not the rank.
_TAKEN = "EVERYRANK_WATCH_RANK"


class Joining:
    def __init__(self, at_start: Mapping[str, str]) -> None:
        """``at_start`` is the environment before the script could change it."""
        self.at_start = at_start
        self.alone_among = _size_if_rank_0()
        """The job's size, until this process joins or has said that it hasn't."""
        self.connected = self.has_stepped = False
        self.timer: threading.Timer | None = None
        rendezvous.around_connecting(self._connect)

    def launchers_port(self) -> str | None:
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return None
        return self.at_start.get("MASTER_PORT") or os.environ.get("MASTER_PORT")

    def stop(self) -> None:
        self.alone_among = 0
        if self.timer:
            self.timer.cancel()

    def say_if_alone(self, when: str) -> None:
        size, self.alone_among = self.alone_among, 0
        cure = "Call torch.distributed.init_process_group() at the script's start."
        _say_apart(size, f"rank 0 {when} without a process group", cure)

    def at_step(self, log: CallLog | None) -> None:
        """On the CPU, Accelerate makes a group, and then takes each process for the only one."""
        is_first, self.has_stepped = not self.has_stepped, True
        if log is None:
            self.say_if_alone("has taken an optimizer step")
        elif is_first and log.rank == 0 and not log.begun:
            _say_apart(
                log.world_size,
                "rank 0 has taken an optimizer step, and has not yet used its process group",
                "Unless they are meant to communicate only later, wrap the model in DDP.",
            )

    def _connect(
        self,
        connect: Callable[..., dist.Store],
        host: str,
        port: int,
        rank: int,
        world_size: int,
        timeout: timedelta,
        use_libuv: bool = True,
    ) -> dist.Store:
        self.stop()
        if (settings := inherited()) is None:
            return connect(host, port, rank, world_size, timeout, use_libuv)
        by_launcher, wanted = rendezvous.expects_launchers_store(host, port), port
        if by_launcher and self._has_changed_port(port, rank, world_size):
            host, port = self.at_start["MASTER_ADDR"], int(self.at_start["MASTER_PORT"])
            if rank == 0:
                hooks.say(_other_port(wanted, f"{host}:{port}"))
        self.connected = False
        waiter = threading.get_ident(), rank, f"{host}:{port}", by_launcher, settings.stall
        self.timer = threading.Timer(settings.stall, self._say_if_waiting, waiter)
        self.timer.name, self.timer.daemon = THREAD_NAME, True
        self.timer.start()
        store: dist.Store
        if by_launcher:  # PyTorch's own client would ask for libuv, which it lacks on Windows.
            store = dist.TCPStore(host, port, world_size, False, timeout, use_libuv=use_libuv)
        else:
            store = connect(host, port, rank, world_size, timeout, use_libuv)
        self.connected = True
        return store if port == wanted else dist.PrefixStore(f"port {wanted}", store)

    def _has_changed_port(self, port: int, rank: int, world_size: int) -> bool:
        """Only a group of just the launcher's ranks can meet at its store instead."""
        names = ("TORCHELASTIC_USE_AGENT_STORE", "RANK", "WORLD_SIZE")
        as_launched = list(map(self.at_start.get, names)) == ["True", str(rank), str(world_size)]
        return as_launched and self.at_start.get("MASTER_PORT", str(port)) != str(port)

    def _say_if_waiting(
        self, thread: int, rank: int, address: str, by_launcher: bool, seconds: float
    ) -> None:
        with other_threads() as frames:
            if not any(map(source.joins_a_group, stack_of(frames.get(thread)))):
                return
        if self.connected or (rank == 0 and not by_launcher):
            why = (
                "for the other ranks. They are slow to start, have failed, don't call "
                "init_process_group, or were given another address or world size."
            )
        elif by_launcher:
            why = (
                "where no store answers. Under torchrun no rank starts one, so leave MASTER_ADDR "
                "and MASTER_PORT as torchrun sets them."
            )
        else:
            why = (
                "where no store answers. Rank 0 starts it: that rank is late or has failed, the "
                "address is not its machine's, or a firewall is in the way."
            )
        hooks.say(fill(f"Rank {rank} has waited for {seconds:g} s at {address}, {why}"))


def _say_apart(size: int, evidence: str, cure: str) -> None:
    if size < 2 or (settings := inherited()) is None or settings.guest:
        return
    if "accelerate" in sys.modules:
        cure = (
            "Where it finds no GPU, Accelerate joins them only if you set ACCELERATE_USE_CPU=1 "
            "(for the Trainer, use_cpu=True)."
        )
    text = (
        f"The {size} processes that were started together never joined: {evidence}. So each works "
        f"by itself, and they may overwrite each other's files. {cure}"
    )
    hooks.say(fill(text))


def _size_if_rank_0() -> int:
    try:
        place = find_place()
    except ValueError:  # Variables that make no sense are the script's to complain of.
        return 0
    if place is None or place.rank or os.environ.get(_TAKEN) == str(place.world_size):
        return 0
    os.environ[_TAKEN] = str(place.world_size)
    return place.world_size


def _other_port(wanted: int, address: str) -> str:
    return fill(
        f"The script has its ranks meet at port {wanted}, where nobody listens: under a launcher "
        f"no rank starts a store, and the launcher's is at {address}. They meet there instead, but "
        "under plain torchrun they would wait until their timeout. Leave MASTER_PORT as the "
        "launcher sets it, as os.environ.setdefault does."
    )
