"""Ranks that serve numbered calls, and keep their state in between."""

import contextlib
import math
import os
import pickle
import shutil
import sys
import warnings
from datetime import timedelta
from typing import Any, Self

import torch

from everyrank._launch.cells import name_cells
from everyrank._launch.client import connect, uses_fork
from everyrank._launch.failures import CAUSE_SECONDS, Failure, describe_exit
from everyrank._launch.job import Request, Spec
from everyrank._launch.limits import check_room
from everyrank._launch.processes import loopback_interface
from everyrank._launch.relay import Relay
from everyrank._launch.shipping import Call, load_result, save_call
from everyrank._watch.channel import FolderChannel, polling
from everyrank._watch.inside import settings
from everyrank._watch.pace import Pace
from everyrank._watch.referee import Referee
from everyrank._watch.timeline import Event, add_events, add_paces, is_recording
from everyrank.accelerator import Place, decide, say_once


class Session:
    """The ranks start with the first call. They end with the last, a failed one, or ``close``."""

    def __init__(
        self, world_size: int, device: str | torch.device | None = None, explain: bool = True
    ) -> None:
        check_room(world_size, uses_fork())
        self.spec = _spec(world_size, device, explain)
        self.ranks, self.calls, self.ended = range(world_size), 0, False
        self.client = connect()
        self.running, self.files = contextlib.ExitStack(), contextlib.ExitStack()
        self.folder = self.files.enter_context(self.client.job_folder())
        self.relays = [Relay(self.folder, world_size, stream) for stream in ("stdout", "stderr")]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self.files:
            self._end_ranks()

    def call(self, call: Call, timeout: timedelta | None = None, last: bool = False) -> list[Any]:
        """Run ``call`` on every rank, and return the results in rank order."""
        if self.ended:
            raise RuntimeError("This session's ranks have ended. Start another session.")
        channel = FolderChannel(self.folder / str(self.calls))
        channel.folder.mkdir(exist_ok=True)
        save_call(call, channel.folder / "call")
        if self.calls == 0:
            check_room(len(self.ranks), uses_fork(), (channel.folder / "call").stat().st_size)
            (self.folder / "spec").write_bytes(pickle.dumps(self.spec))
        failed = True
        try:
            channel.post("request", Request(is_recording(), last))
            if self.calls == 0:
                self.running.enter_context(self.client.running(self.folder, len(self.ranks)))
            self.calls += 1
            if error := self._supervise(call, channel, timeout):
                raise error
            failed = False
        finally:
            try:
                if failed or last:
                    self._end_ranks()
            finally:
                for relay in self.relays:
                    relay.drain(failed)
        events = channel.gather("done", self.ranks, list[Event]).values()
        add_events([event for of_rank in events for event in of_rank])
        add_paces(channel.gather("pace", self.ranks, Pace), len(self.ranks))
        try:
            return [_result(call, channel, rank) for rank in self.ranks]
        finally:
            shutil.rmtree(channel.folder, ignore_errors=True)

    def _end_ranks(self) -> None:
        self.ended = True
        self.running.close()

    def _supervise(
        self, call: Call, channel: FolderChannel, timeout: timedelta | None
    ) -> Exception | None:
        """Wait for every rank to return, or else give the error of whatever is to blame."""
        size, seconds = len(self.ranks), timeout.total_seconds() if timeout else None
        referee = Referee(channel, size, self.spec.explain, seconds)
        running, first_failure = set(self.ranks), math.inf
        failures: dict[int, Failure] = {}
        for now in polling():
            self.client.check_alive()
            running -= {rank for rank in running if channel.has(f"{rank}.done")}
            failures |= self._failures(channel, running - failures.keys())
            if failures:
                first_failure = min(first_failure, now)
                # A rank that cleans up in `finally` makes its peers fail before it does.
                cause = min(failures.values(), key=lambda f: (f.consequence, f.earlier, f.rank))
                no_more = running <= failures.keys() or now - first_failure > CAUSE_SECONDS
                if no_more or not cause.consequence:
                    error = cause.as_error(size, name_cells)
                    with contextlib.suppress(Exception):  # Not every exception survives pickling.
                        error.__cause__ = _result(call, channel, cause.rank)
                    return error
            elif deadlock := referee.verdict(ended=not running):
                return deadlock
            elif not (running or referee.in_doubt_since):
                break
            for relay in self.relays:
                relay.pump(set(self.ranks) - running)
        return None

    def _failures(self, channel: FolderChannel, ranks: set[int]) -> dict[int, Failure]:
        failures = {}
        for rank, code in FolderChannel(self.folder).gather("exit", ranks, int).items():
            crash = self.folder / f"{rank}.crash"
            # A rank with no such file died before it could redirect its output.
            stack = crash.read_text("utf-8") if crash.exists() else self.client.last_words()
            failures[rank] = describe_exit(rank, code, stack)
        return failures | channel.gather("failed", ranks, Failure)


def _result(call: Call, channel: FolderChannel, rank: int) -> Any:
    try:
        return load_result(channel.folder / f"{rank}.result", call.definitions)
    except Exception as error:
        raise pickle.UnpicklingError(
            f"Can't rebuild rank {rank}'s result in the caller ({error!r}). Return plain "
            "data, such as tensors, numbers or a state_dict."
        ) from error


def _spec(world_size: int, device: str | torch.device | None, explain: bool) -> Spec:
    places = [Place(rank, world_size, rank, world_size) for rank in range(world_size)]
    ranks = [(place, decide(place, device)) for place in places]
    if note := ranks[0][1].note:
        say_once(note)
    outer = ("MASTER_ADDR", "MASTER_PORT", settings.VARIABLE)
    environ = {k: v for k, v in os.environ.items() if k not in outer}
    # Left alone, the backends listen on whatever address the host name resolves to, if any.
    if interface := loopback_interface():
        environ |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}
    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in environ:
        threads = max(1, threads // world_size)
    # A filter on another library's class would make every rank import that library.
    filters = [f for f in warnings.filters if f[2].__module__ == "builtins"]
    return Spec(ranks, threads, environ, os.getcwd(), sys.path, sys.argv, filters, explain)
