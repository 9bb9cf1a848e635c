"""A spawned rank that serves one launch after another, because importing torch takes seconds.

After each launch it puts itself back as it was before the first. If something has changed that it
can't undo, it ends, and a new interpreter takes its place: a thread, a process, a descriptor, a
signal handler or a group that is left behind, a setting in PyTorch's C++, or an import of native
code. It doesn't notice audit hooks, or the slots and arrays of objects made at import.

The server gives orders on standard input: a line with a folder and a rank, and once all ranks have
returned, an empty one.
"""

import contextlib
import contextvars
import csv
import gc
import importlib
import json
import os
import signal
import socket
import sys
import tracemalloc
from collections.abc import Callable
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import IO, Any

import psutil
import torch

from everyrank._base.channel import FolderChannel
from everyrank._base.imports import wrap
from everyrank._launch.heap import Heap
from everyrank._launch.preload import preload
from everyrank._launch.processes import Afterwards
from everyrank._launch.rank import Rank, end_with, redirect_output
from everyrank._launch.surroundings import inherited
from everyrank._torch import native

_variables_set: list[Any] = []


def main(server_pid: int, modules: list[str]) -> None:
    orders = open(os.dup(0), "rb", buffering=0)  # noqa: SIM115
    end_with(server_pid)
    preload(modules)
    start = _Start()
    gc.freeze()
    while line := orders.readline():
        folder, rank = json.loads(line)
        spent = contextvars.copy_context().run(_serve, Path(folder), rank, orders)
        afterwards = Afterwards(False, []) if spent else start.go_back()
        FolderChannel(Path(folder)).post(f"{rank}.afterwards", afterwards)
    os._exit(0)


def _serve(folder: Path, number: int, orders: IO[bytes]) -> bool:
    """Return whether the process is of no further use."""
    with contextlib.ExitStack() as files:
        redirect_output(folder, number, files)
        importlib.invalidate_caches()
        rank = Rank(folder, number)
        rank.serve()
        orders.readline()
        return not rank.leave()


class _Start:
    def __init__(self) -> None:
        self.environ, self.threads = dict(os.environ), torch.get_num_threads()
        self.torch, self.process = native.settings(), _process_settings()
        wrap(os, "putenv", _note_variable)
        self.modules = set(sys.modules)
        self.heap = Heap(sys.modules, spared=native.OPERATOR_TABLES)

    def go_back(self) -> Afterwards:
        # Python code can be imported again. Native code can't, and torch's modules register some.
        lasting = [
            name
            for name, module in list(sys.modules.items())
            if name not in self.modules and (name.startswith("torch.") or _is_native(module))
        ]
        native.forget_launch()
        torch.set_num_threads(self.threads)
        if native.settings() != self.torch:
            return Afterwards(False, [])
        if lasting:
            # Other libraries read the launch's environment when they load, or change PyTorch.
            early = {"torch", "numpy", *sys.stdlib_module_names}
            return Afterwards(False, [name for name in lasting if name.partition(".")[0] in early])
        for name in _variables_set:
            os.unsetenv(name)
        os.environ.clear()
        os.environ.update(self.environ)
        os.chdir(sys.prefix)  # Windows won't remove a folder that a process is in.
        self.heap.restore()
        gc.collect()
        return Afterwards(_process_settings() == self.process, [])


def _note_variable(putenv: Callable[..., None], name: Any, value: Any) -> None:
    """``os.environ`` doesn't know of a variable that was set past it."""
    putenv(name, value)
    _variables_set.append(name)


def _is_native(module: object) -> bool:
    file = getattr(module, "__dict__", {}).get("__file__")
    return str(file).endswith(tuple(EXTENSION_SUFFIXES))


def _process_settings() -> list[Any]:
    """Read what is neither put back, nor set anew from the next caller's ``Surroundings``."""
    process = psutil.Process()
    found: list[Any] = [inherited(), process.children()]
    found += [signal.getsignal(number) for number in signal.valid_signals()]
    found += [sys.gettrace(), sys.getprofile(), sys.getswitchinterval(), tracemalloc.is_tracing()]
    found += [sys.get_int_max_str_digits(), socket.getdefaulttimeout(), csv.field_size_limit()]
    found += [gc.isenabled(), gc.get_threshold()]
    if sys.platform != "win32":
        # A group that something still holds shows by its open connections.
        found += [process.num_fds(), signal.alarm(0), signal.pthread_sigmask(signal.SIG_BLOCK, [])]
    return found
