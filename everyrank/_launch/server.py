"""The process that starts and ends ranks for one caller.

Forking the caller itself breaks once it has used autograd, OpenMP or an accelerator, and a fresh
interpreter spends seconds importing torch. This process imports torch once, computes nothing and
touches no device, so that it stays safe to fork. Where fork is not an option, it starts fresh
interpreters instead. Either way it outlives a killed caller just long enough to clean up.
"""

import contextlib
import gc
import importlib
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
import warnings
from pathlib import Path
from typing import Any

import psutil

from everyrank._launch.disk import post_anyway
from everyrank._launch.processes import is_alive, kill_rank
from everyrank._torch.source import LAZY_IMPORTS
from everyrank._watch.channel import FolderChannel


def python_command(module: str, *args: object) -> list[str]:
    """Build the command that runs ``module.main(*args)`` with this process's import path."""
    path = [entry for entry in sys.path if isinstance(entry, str)]  # Imports ignore the rest.
    code = f"import sys; sys.path[:] = {path!r}; from {module} import main; main(*{args!r})"
    return [sys.executable, "-c", code]


def preload() -> None:
    """Import what every rank of every launch would otherwise import by itself."""
    gc.disable()  # Imports make many objects and little garbage.
    for module in ("everyrank._launch.rank", *LAZY_IMPORTS):
        with contextlib.suppress(ImportError):  # A rank that needs it will report this itself.
            importlib.import_module(module)
    with contextlib.suppress(ImportError):
        importlib.import_module("everyrank._watch.hooks").install()
    # Keeps the collector from touching, and so copying, the pages that ranks share.
    gc.freeze()
    gc.enable()


class Forked:
    """A forked rank, with the part of ``subprocess.Popen``'s interface that the server uses."""

    def __init__(self, folder: Path, rank: int) -> None:
        from everyrank._launch.rank import main as run_rank

        server = os.getpid()
        with warnings.catch_warnings():
            # Python warns of other threads. Ours only sleep or read, and hold no lock meanwhile.
            warnings.simplefilter("ignore", DeprecationWarning)
            self.pid = os.fork()
        if self.pid == 0:
            try:
                os.setpgid(0, 0)
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                run_rank(str(folder), rank, server)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        # Both sides set the group, so that it exists whichever runs first.
        with contextlib.suppress(OSError):
            os.setpgid(self.pid, self.pid)

    def poll(self) -> int | None:
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None

    def wait(self) -> None:
        os.waitpid(self.pid, 0)


class Server:
    def __init__(self, fork: bool) -> None:
        self.fork = fork
        self.jobs: dict[Path, dict[int, Forked | subprocess.Popen[bytes]]] = {}

    def start(self, folder: Path, world_size: int) -> None:
        if not FolderChannel(folder).take("wanted"):
            return
        ranks = self.jobs[folder] = {}
        for rank in range(world_size):
            if self.fork:
                ranks[rank] = Forked(folder, rank)
            else:
                command = python_command("everyrank._launch.rank", str(folder), rank, os.getpid())
                ranks[rank] = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, start_new_session=True
                )
            _tell(folder, f"{rank}.pid", ranks[rank].pid)

    def stop(self, folder: Path) -> None:
        if folder not in self.jobs:
            return
        ranks = self.jobs.pop(folder).values()
        for process in ranks:
            kill_rank(process.pid)
        for process in ranks:
            process.wait()
        with contextlib.suppress(OSError):
            FolderChannel(folder).take("running")

    def report_exits(self) -> None:
        for folder, ranks in self.jobs.items():
            for rank, process in list(ranks.items()):
                if (code := process.poll()) is not None:
                    kill_rank(ranks.pop(rank).pid)
                    _tell(folder, f"{rank}.exit", code)


def _tell(folder: Path, key: str, value: int) -> None:
    # A caller that is interrupted twice removes the folder without waiting for the ranks to end.
    with contextlib.suppress(FileNotFoundError):
        post_anyway(folder.parent, FolderChannel(folder), key, value)


def main(root: str, caller_pid: int, fork: bool) -> None:
    """Serve requests, one JSON line each on standard input, until the caller has gone."""
    server = Server(fork)
    requests: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
    ready = threading.Event()

    def caller_left() -> None:
        if not ready.is_set():  # No rank exists yet, so don't sit out the import of torch.
            shutil.rmtree(root, ignore_errors=True)
            os._exit(0)
        requests.put(None)

    def read_requests() -> None:
        with open(0, "rb", buffering=0, closefd=False) as pipe:
            for line in pipe:
                requests.put(json.loads(line))
        caller_left()

    def watch_caller() -> None:
        # The pipe alone won't do: a forked child of the caller may hold it open.
        with contextlib.suppress(psutil.NoSuchProcess):
            caller = psutil.Process(caller_pid)
            while is_alive(caller):
                time.sleep(0.5)
        caller_left()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    for target in (read_requests, watch_caller):
        threading.Thread(target=target, daemon=True).start()
    if fork:
        preload()
    ready.set()
    try:
        while True:
            server.report_exits()
            try:
                request = requests.get(timeout=0.05 if server.jobs else None)
            except queue.Empty:
                continue
            if request is None:
                break
            if "start" in request:
                server.start(Path(request["start"]), request["world_size"])
            else:
                server.stop(Path(request["stop"]))
    finally:
        for folder in list(server.jobs):
            server.stop(folder)
    shutil.rmtree(root, ignore_errors=True)
    os._exit(0)  # Unloading torch takes a second, which the caller would wait for.
