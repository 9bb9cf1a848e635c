"""The life of one rank, from a bare process to its last result."""

import contextlib
import faulthandler
import gc
import itertools
import os
import pickle
import select
import socket
import sys
import threading
import time
import types
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import psutil
import torch
import torch.distributed as dist

from everyrank import accelerator
from everyrank._base.channel import FolderChannel
from everyrank._base.imports import after_import
from everyrank._guard.matching import Matcher
from everyrank._guard.monitor import Monitor
from everyrank._launch import exiting, patches, shipping
from everyrank._launch.debugger import Debugger
from everyrank._launch.disk import post_anyway
from everyrank._launch.exiting import flush_output
from everyrank._launch.failures import Failure, describe_exception, own_frames
from everyrank._launch.interrupts import Interrupter
from everyrank._launch.job import Request, Spec
from everyrank._launch.output import bars, displays, logs, messages
from everyrank._launch.own_modules.mirror import Mirror
from everyrank._launch.processes import is_alive, kill_rank
from everyrank._launch.randomness import reseed
from everyrank._launch.shipping import load_call, save_result
from everyrank._torch.versions import prepare_torch
from everyrank._trace import hooks
from everyrank._trace.call_log import CallLog
from everyrank._trace.recorder import Recorder
from everyrank._trace.sites import THREAD_NAME, run_program

prepare_torch()

# While the reader is in one rank's debugger, the others may be waiting in a collective.
_WHILE_DEBUGGING = timedelta(days=1)


def main(folder_name: str, rank: int, server_pid: int) -> NoReturn:
    folder = Path(folder_name)
    redirect_output(folder, rank, contextlib.ExitStack())
    end_with(server_pid)
    gc.freeze()
    Rank(folder, rank).serve()
    # Leaving now would close this rank's connections, and its peers would fail with "connection
    # closed" in place of the real cause. The server ends all ranks together.
    while True:
        time.sleep(60)


class Rank:
    def __init__(self, folder: Path, rank: int) -> None:
        self.folder, self.rank, self.size = folder, rank, 0
        self.channel = FolderChannel(folder / "0")
        self.definitions: list[Any] = []
        self.mirror = Mirror(folder)
        self.debugger = Debugger(rank, lambda: self.channel)
        self.interrupter: Interrupter | None = None
        self.monitor: Monitor | None = None
        self.recorder: Recorder | None = None
        self.bell: socket.socket | None = None
        self.reusable = False

    def serve(self) -> None:
        for number in itertools.count(1):
            error = None
            try:
                if number == 1:
                    self._join()
                if self._answer().last:
                    return
            except BaseException as raised:
                self._report(error := raised)
            following = FolderChannel(self.folder / str(number))
            while not following.has("request"):
                if error is not None and self.channel.has(f"{self.rank}.debug"):
                    self._post_mortem(error)
                self._doze()
            self.channel = following
            if self.monitor:
                self.monitor.stop()

    def leave(self) -> bool:
        """Let go of a job that all ranks have finished. Return whether another could follow."""
        assert self.monitor is not None
        self.monitor.stop(wait=True)
        hooks.remove()
        os.close(self.send.descriptor)
        return self.reusable and not self.call_log.unfinished()

    def _report(self, error: BaseException) -> None:
        earlier = len(self.channel.gather("failed", range(self.size), Failure))
        failure = describe_exception(self.rank, error, earlier)
        exiting.flush_files(self.folder)
        flush_output()
        with contextlib.suppress(Exception):  # The traceback is enough if it can't be pickled.
            self._save(error)
        if self.interrupter and self.monitor:  # The caller must learn whether the ranks are level.
            with contextlib.suppress(OSError):
                self.monitor.report_return()
        post_anyway(self.folder.parent, self.channel, f"{self.rank}.failed", failure)

    def _post_mortem(self, error: BaseException) -> None:
        try:
            self.debugger.post_mortem(error.with_traceback(own_frames(error)))
        except Exception as trouble:
            print(trouble, file=sys.stderr)
        flush_output()
        self.channel.take(f"{self.rank}.debug")

    def _doze(self) -> None:
        if self.bell is None:
            time.sleep(0.02)
        elif select.select([self.bell], [], [], 0.1)[0]:
            with contextlib.suppress(OSError):
                self.bell.recv(1)

    def _join(self) -> None:
        spec: Spec = pickle.loads((self.folder / "spec").read_bytes())
        self.size, (place, setup) = len(spec.ranks), spec.ranks[self.rank]
        spec.surroundings.adopt()
        torch.set_num_threads(spec.threads)
        reseed()  # Forked ranks inherit one random state.
        exiting.begin()
        sys.meta_path.insert(0, self.mirror)
        os.environ.update(setup.environ | setup.mask)
        store = dist.FileStore(str(self.folder / "store"), -1)
        patches.meet_at(store)
        timeout = _WHILE_DEBUGGING if spec.explain and spec.has_terminal else None
        accelerator.join_group(place, setup.device, dist.PrefixStore("first", store), timeout)
        matcher = Matcher(self.folder / "calls", self.rank, self.size) if spec.explain else None
        self.call_log = CallLog(self.rank, self.size, matcher)
        self._connect_to_reader(spec, setup.device.type)
        if spec.lives:
            self._live()

    def _connect_to_reader(self, spec: Spec, device_type: str) -> None:
        send = self.send = messages.Sender(self.folder, self.rank)
        self.loggers = logs.Follower(send)
        self.debugger.install()
        after_import("tqdm.std", lambda std: bars.send_bars(std.tqdm, send, spec.redraws))
        patches.send_definitions_to_workers()
        if spec.notebook:
            displays.send_displays(send)
        if self.rank == 0 and self.size > 1 and device_type == "cpu":
            after_import("accelerate.state", patches.warn_if_accelerate_trains_alone)

    def _live(self) -> None:
        sys.modules["__main__"] = types.ModuleType("__main__")
        shipping.received = {}
        self.interrupter = Interrupter(self.call_log, lambda: self.channel)
        self.bell = socket.socket(type=socket.SOCK_DGRAM)
        self.bell.bind(("127.0.0.1", 0))
        FolderChannel(self.folder).post(f"{self.rank}.bell", self.bell.getsockname()[1])

    def _answer(self) -> Request:
        request, call_log = self.channel.read("request", Request), self.call_log
        assert request is not None
        self.loggers.follow(request.loggers)
        if call_log.matcher or request.record:
            hooks.install(call_log)
        else:
            hooks.remove()
        # Even without hooks, it can say where the rank is.
        self.monitor = Monitor(call_log, self.channel)
        self.definitions = []
        self.recorder = None
        try:
            if self.rank in request.absent:
                self._save(None)
            else:
                self._run(request)
            if request.last:
                self.reusable = exiting.finish(self.folder)
        finally:
            if self.recorder:
                self.recorder.stop()
        flush_output()
        self.monitor.report_return()
        self.channel.post(f"{self.rank}.done", self.recorder and self.recorder.recording())
        return request

    def _run(self, request: Request) -> None:
        with self.mirror.preparing(pickle.loads((self.channel.folder / "texts").read_bytes())):
            call = load_call(self.channel.folder / "call")
        self.definitions = call.definitions
        self.recorder = Recorder(self.call_log) if request.record else None
        try:
            with (
                self.interrupter.during(request.absent)
                if self.interrupter
                else contextlib.nullcontext()
            ):
                result = run_program(call.fn, *call.args)
        finally:
            displays.show_open_figures()
        self._save(result)

    def _save(self, value: object) -> None:
        save_result(value, self.channel.folder / f"{self.rank}.result", self.definitions)


def redirect_output(folder: Path, rank: int, undo: contextlib.ExitStack) -> None:
    """Redirect the descriptors, not just ``sys.stdout``, to catch C++ and subprocesses too."""
    append = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    for descriptor, path, flags in (
        (0, os.devnull, os.O_RDONLY),
        (1, folder / f"{rank}.out", append),
        (2, folder / f"{rank}.err", append),
    ):
        undo.callback(os.close, before := os.dup(descriptor))
        undo.callback(os.dup2, before, descriptor)
        opened = os.open(path, flags)
        os.dup2(opened, descriptor)
        os.close(opened)
    sys.stdout, sys.stderr = (
        open(fd, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for fd in (1, 2)
    )
    undo.callback(os.close, crash := os.open(folder / f"{rank}.crash", append))
    faulthandler.enable(crash, all_threads=False)
    undo.callback(faulthandler.disable)


def end_with(server_pid: int) -> None:
    threading.Thread(target=_die_with, args=(server_pid,), name=THREAD_NAME, daemon=True).start()


def _die_with(server_pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        server = psutil.Process(server_pid)
        while is_alive(server):
            time.sleep(0.5)
    kill_rank(os.getpid())
