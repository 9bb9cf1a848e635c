"""Ranks that serve numbered calls, and keep their state in between."""

import contextlib
import math
import os
import pickle
import shutil
import socket
import sys
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Self

import torch

from everyrank._base.channel import FolderChannel, polling
from everyrank._guard import settings
from everyrank._guard.outside import OutsideGuard
from everyrank._launch import disk, shipping, terminal
from everyrank._launch.cells import in_notebook, name_cells, without_traceback
from everyrank._launch.client import connect, idle_ranks, uses_fork
from everyrank._launch.devices import decide, say_once
from everyrank._launch.failures import CAUSE_SECONDS, Failure, describe_exit
from everyrank._launch.interrupts import PATIENCE_SECONDS
from everyrank._launch.job import Request, Spec
from everyrank._launch.limits import check_room
from everyrank._launch.output import logs
from everyrank._launch.output.bars import Bars, can_redraw
from everyrank._launch.output.relay import Relay
from everyrank._launch.own_modules.changes import Answerer
from everyrank._launch.own_modules.imported import watch_imports
from everyrank._launch.processes import on_loopback
from everyrank._launch.shipping import Call, load_result, save_call
from everyrank._launch.surroundings import Surroundings
from everyrank._trace.recorder import Recording
from everyrank._trace.timeline import add_recordings, is_recording
from everyrank.accelerator import Place

watch_imports()

_EXITING = timedelta(seconds=5)
_KEPT = "The ranks and their variables are kept."
_LOST = "The ranks had to be ended, and their variables are lost. The next call starts new ones."


class Supervisor:
    """The ranks start with the first call. They end with the last, a failed one, or ``close``.

    Ranks that ``live`` outlast a failure too, if all of them end the call after the same operation.
    """

    @disk.named_if_full()
    def __init__(
        self,
        world_size: int,
        device: str | torch.device | None = None,
        explain: bool = True,
        lives: bool = False,
    ) -> None:
        check_room(world_size, uses_fork(), idle=idle_ranks())
        self.spec = _spec(world_size, device, explain, lives)
        self.ranks, self.calls, self.ended = range(world_size), 0, False
        self.client, self.owner = connect(), os.getpid()
        self.running, self.files = contextlib.ExitStack(), contextlib.ExitStack()
        self.folder = self.files.enter_context(self.client.job_folder())
        self.bars = Bars()
        streams = ("stdout", "stderr")
        self.relays = [Relay(self.folder, world_size, stream, self.bars) for stream in streams]
        self.last = False
        """Whether the ranks are done with a launch, and might serve another."""
        self.level = False
        """Whether the ranks could take another call."""
        self.raised: tuple[FolderChannel, int] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if os.getpid() == self.owner:  # Not in a forked copy of the caller.
            with self.files, self.running:
                if self.spec.lives and self.level and not self.ended:
                    # Ranks that have died, or can't exit in time, are ended all the same.
                    with contextlib.suppress(Exception):
                        self.call(Call(int, ()), _EXITING, last=True, absent=self.ranks)
                self.ended = True

    @disk.named_if_full()
    def call(
        self,
        call: Call,
        timeout: timedelta | None = None,
        last: bool = False,
        absent: Sequence[int] = (),
        debug: bool = False,
    ) -> list[Any]:
        """Run ``call`` on every rank, and return the results in rank order."""
        if self.ended:
            raise RuntimeError("These ranks have ended.")
        channel = FolderChannel(self.folder / str(self.calls))
        channel.folder.mkdir(exist_ok=True)
        save_call(call, channel.folder / "call")
        self.modules = Answerer(self.folder)
        (channel.folder / "texts").write_bytes(pickle.dumps(self.modules.texts))
        if self.spec.lives:
            shipping.sent.update(shipping.classes_of(call))
        if self.calls == 0:
            size = (channel.folder / "call").stat().st_size
            check_room(len(self.ranks), uses_fork(), size, idle_ranks())
            (self.folder / "spec").write_bytes(pickle.dumps(self.spec))
        seconds = timeout.total_seconds() if timeout else None
        guard = OutsideGuard(channel, len(self.ranks), self.spec.explain, seconds)
        error: BaseException | None = None
        self.last = last and not self.spec.lives
        self.level, earlier, self.raised = False, self.raised, None
        try:
            self._request(channel, Request(is_recording(), last, logs.settings(), list(absent)))
            error = self._supervise(call, channel, guard)
            if self.raised and (debug or terminal.wants_post_mortem()):
                self.post_mortem()
        except KeyboardInterrupt as interrupt:
            error, self.raised = interrupt, None
            where = self._interrupt(channel, guard)
        finally:
            try:
                if last or not self.level:
                    self._end_ranks()
            finally:
                self._drain(failed=not self.level)
                self.bars.leave()
        if earlier:
            shutil.rmtree(earlier[0].folder, ignore_errors=True)
        fate = (_KEPT if self.level else _LOST) * self.spec.lives
        if isinstance(error, KeyboardInterrupt):
            if said := "\n\n".join(filter(None, [where and f"Interrupted.\n\n{where}", fate])):
                print(said, file=sys.stderr, flush=True)
            raise without_traceback(error)
        if error:
            for remark in filter(None, [disk.is_full() and disk.advice(), fate]):
                error.args = (f"{error}\n\n{remark}",)
            raise error
        add_recordings(channel.gather("done", self.ranks, Recording), len(self.ranks))
        try:
            return [_result(call, channel, rank) for rank in self.ranks]
        finally:
            shutil.rmtree(channel.folder, ignore_errors=True)

    def post_mortem(self) -> None:
        if self.raised is None or self.ended:
            raise RuntimeError("There is nothing to debug: no living rank raised in the last call.")
        channel, rank = self.raised
        channel.post(key := f"{rank}.debug")
        for _ in polling():
            self._answer_debugger(channel)
            self.modules.serve()
            if not channel.has(key) or (self.folder / f"{rank}.exit").exists():
                break
            self.client.check_alive()
        self._drain()

    def _request(self, channel: FolderChannel, request: Request) -> None:
        channel.post("request", request)
        if self.calls == 0:
            on_cpu = self.spec.ranks[0][1].device.type == "cpu"
            self.running.enter_context(
                self.client.running(
                    self.folder, len(self.ranks), on_cpu, lambda: self.last and self.level
                )
            )
        elif self.spec.lives:
            with socket.socket(type=socket.SOCK_DGRAM) as bell:
                for port in FolderChannel(self.folder).gather("bell", self.ranks, int).values():
                    bell.sendto(b".", ("127.0.0.1", port))
        self.calls += 1

    def _end_ranks(self) -> None:
        self.ended = True
        self.running.close()

    def _drain(self, failed: bool = False) -> None:
        for relay in self.relays:
            relay.drain(failed)

    def _answer_debugger(self, channel: FolderChannel) -> float:
        """Return how long the reader took."""
        if (prompt := channel.read("prompt", terminal.Prompt)) is None:
            return 0.0
        began = time.monotonic()
        channel.take("prompt")
        with terminal.uncaptured():
            self._drain()
        channel.post("answer", terminal.ask(prompt))
        return time.monotonic() - began

    def _supervise(
        self, call: Call, channel: FolderChannel, guard: OutsideGuard
    ) -> Exception | None:
        """Wait for every rank to return, or else give the error of whatever is to blame."""
        running, first_failure, told = set(self.ranks), math.inf, False
        failures: dict[int, Failure] = {}
        for now in polling():
            self.client.check_alive()
            if now > CAUSE_SECONDS and disk.is_full():
                say_once(f"{disk.advice()} Until then, no hang can be explained.")
            guard.began += self._answer_debugger(channel)
            self.modules.serve()
            running -= {rank for rank in running if channel.has(f"{rank}.done")}
            failures |= self._failures(channel, running - failures.keys())
            busy = running - failures.keys()
            if failures:
                first_failure = min(first_failure, now)
                # A rank that cleans up in `finally` makes its peers fail before it does.
                cause = min(failures.values(), key=lambda f: (f.consequence, f.earlier, f.rank))
                late = now - first_failure > CAUSE_SECONDS
                if self.spec.lives and all(
                    f.raised and not f.consequence for f in failures.values()
                ):
                    stuck = guard.verdict(ended=not busy)
                    self.level = not (busy or stuck or guard.in_doubt_since)
                    if self.level or stuck:
                        return self._blame(cause, call, channel, stuck)
                    if late and not told:
                        told = True
                        waiting = f"Rank {cause.rank} {cause.what}\nThe others are still running."
                        print(waiting, file=sys.stderr, flush=True)
                elif late or not busy or not cause.consequence:
                    return self._blame(cause, call, channel)
            elif deadlock := guard.verdict(ended=not running):
                return deadlock
            elif not (running or guard.in_doubt_since):
                break
            for relay in self.relays:
                relay.pump(set(self.ranks) - running)
        self.level = True
        return None

    def _blame(
        self, cause: Failure, call: Call, channel: FolderChannel, stuck: Exception | None = None
    ) -> Exception:
        error = cause.as_error(len(self.ranks), name_cells)
        if stuck:
            error.args = (f"{error}\n\nThe other ranks went on, to an operation that needs it.",)
        with contextlib.suppress(Exception):  # Not every exception survives pickling.
            error.__cause__ = _result(call, channel, cause.rank)
        if cause.raised not in (None, "BdbQuit"):
            self.raised = channel, cause.rank
        return error

    def _interrupt(self, channel: FolderChannel, guard: OutsideGuard) -> str:
        """Return where the ranks were. Those that live are stopped, in step if that can be done."""
        if not FolderChannel(self.folder).has_all("pid", self.ranks):
            return ""
        where = guard.whereabouts()
        if self.spec.lives:
            channel.post("interrupt")
            for waited in polling():
                self.modules.serve()
                stopped = channel.has_all("interrupted", self.ranks) and all(
                    channel.has(f"{rank}.done") or channel.has(f"{rank}.failed")
                    for rank in self.ranks
                )
                if guard.verdict(ended=stopped) or waited > PATIENCE_SECONDS:
                    break
                if stopped and not guard.in_doubt_since:
                    self.level = True
                    break
        return where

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


def _spec(world_size: int, device: str | torch.device | None, explain: bool, lives: bool) -> Spec:
    places = [Place(rank, world_size, rank, world_size) for rank in range(world_size)]
    ranks = [(place, decide(place, device)) for place in places]
    if note := ranks[0][1].note:
        say_once(note)
    outer = ("MASTER_ADDR", "MASTER_PORT", settings.VARIABLE)
    environ = {k: v for k, v in os.environ.items() if k not in outer}
    environ |= on_loopback()
    threads = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in environ:
        threads = max(1, threads // world_size)
    reader = lives, in_notebook(), can_redraw(), terminal.is_there()
    return Spec(ranks, threads, Surroundings.here(environ), explain, *reader)
