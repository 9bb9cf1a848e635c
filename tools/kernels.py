"""Start the kernels in which nbval runs notebooks.

A cold kernel imports PyTorch, and so does its launch server, which is most of a short lesson's
time. A warm one is a fork, with its server, of a process that has done only those imports.
"""

import atexit
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
from importlib import import_module
from typing import Any

import psutil

from everyrank._base.channel import wait_until
from everyrank._launch import client
from everyrank._launch.forking import forking_pythons, run_as_python
from everyrank._launch.preload import preload
from everyrank._launch.processes import is_alive

# Not ipykernel: in ranks that had it, tqdm would take itself to be in a notebook.
_OF_A_LESSON = ("IPython", "matplotlib.figure", "everyrank._launch.api")


class Kernel(psutil.Process):
    """The part of ``Popen`` that jupyter_client uses, for a process that is not our child."""

    stdin = stdout = stderr = None

    def poll(self) -> int | None:
        return None if is_alive(self) else 0

    def wait(self, timeout: float | None = None) -> int:
        wait_until(lambda: not is_alive(self))
        return 0


def manager(**options: Any) -> Any:
    """Return a kernel's manager that needs no port, which another test's ranks might take first."""
    from jupyter_client import KernelManager

    if sys.platform == "win32":
        return KernelManager(**options)
    folder = tempfile.mkdtemp(dir=_sockets().name)
    return KernelManager(transport="ipc", ip=f"{folder}/k", **options)


@functools.cache
def _sockets() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    return folder


def start(command: list[str], env: dict[str, str], warm: bool, **options: Any) -> Any:
    from jupyter_client import launch_kernel

    # With this variable, ipykernel would not show what C++ writes, and readers do see that.
    env = {name: value for name, value in env.items() if name != "PYTEST_CURRENT_TEST"}
    if not (warm and client.uses_fork()):
        return launch_kernel(command, env=env, **options)
    parent = _parent()
    assert parent.stdin and parent.stdout
    print(json.dumps([command[1:], env, str(options["cwd"])]), file=parent.stdin, flush=True)
    return Kernel(int(parent.stdout.readline()))


@functools.cache
def _parent() -> subprocess.Popen[str]:
    environ = os.environ | {
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",  # as ipykernel sets it
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    }
    pipe, command = subprocess.PIPE, [sys.executable, "-m", __name__]
    return subprocess.Popen(command, env=environ, stdin=pipe, stdout=pipe, text=True)


def serve() -> None:
    preload(_OF_A_LESSON)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    nothing = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    for line in sys.stdin:
        words, env, cwd = json.loads(line)
        command = [sys.executable, "-c", f"import tools.kernels as k; k.run({words!r})"]
        options: Any = nothing | {"env": env | {"JPY_PARENT_PID": str(os.getpid())}, "cwd": cwd}
        with forking_pythons():
            print(subprocess.Popen(command, start_new_session=True, **options).pid, flush=True)


def run(words: list[str]) -> None:
    with forking_pythons():
        client.connect()
    run_as_python(words[words.index("-m") :])


if __name__ == "__main__":
    import_module("tools.kernels").serve()
