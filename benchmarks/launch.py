"""Time two CPU ranks that build a DDP model and take one optimizer step, under each launcher.

make bench BENCH=launch
"""

import contextlib
import io
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import _one_step

# notebook_launcher forks this process. Its best case is that this is imported already.
import torch._dynamo  # noqa: F401
import torch.multiprocessing as mp
from _report import machine, spread
from accelerate import notebook_launcher

from everyrank import launch
from everyrank._launch.processes import loopback_interface

ROUNDS = 3
LAUNCHES_PER_ROUND = 10


def with_launch() -> None:
    launch(_one_step.one_step, device="cpu")


def in_a_new_script(module: str) -> None:
    code = f"from {module} import launch; import _one_step as j; launch(j.one_step, device='cpu')"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)


def without_fork() -> tuple[float, list[float]]:
    """Time a new script's first launch, and those that follow it."""
    code = (
        "import launch as b; "
        "print(*(b.seconds(b.with_launch) for _ in range(1 + b.LAUNCHES_PER_ROUND)))"
    )
    environment = os.environ | {"EVERYRANK_START_METHOD": "spawn"}
    printed = subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parent, env=environment
    )
    first, *later = map(float, printed.split())
    return first, later


def with_torchrun() -> None:
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, _one_step.__file__]
    subprocess.run(command, check=True, capture_output=True)


def with_spawn() -> None:
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(_one_step.in_own_group, (Path(folder, "store").as_uri(), 2), nprocs=2)


def with_accelerate() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # It leaves a TORCH variable behind, for which launch would restart its server.
    with mock.patch.dict(os.environ), contextlib.redirect_stdout(io.StringIO()):
        notebook_launcher(_one_step.in_own_group, num_processes=2, use_port=str(port))


def seconds(job: Callable[[], None]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def main() -> None:
    if interface := loopback_interface():
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    with_launch()
    time.sleep(3)  # As between two cells. The server uses its first pause to make forks cheaper.
    times: dict[str, list[float]] = {}
    # Only the public name starts the server early.
    scripts = {"new script": "everyrank", "  not overlapped": "everyrank._launch.api"}
    # The launchers take turns, so that a busy spell on the machine touches them all.
    for _ in range(ROUNDS):
        for _ in range(LAUNCHES_PER_ROUND):
            times.setdefault("launch, warm", []).append(seconds(with_launch))
            times.setdefault("notebook_launcher", []).append(seconds(with_accelerate))
        for name, module in scripts.items():
            times.setdefault(name, []).append(seconds(partial(in_a_new_script, module)))
        first, later = without_fork()
        times.setdefault("spawn, first", []).append(first)
        times.setdefault("spawn, later", []).extend(later)
        times.setdefault("mp.spawn", []).append(seconds(with_spawn))
        times.setdefault("torchrun", []).append(seconds(with_torchrun))

    print(f"Two ranks, one DDP step. {machine()}")
    baseline = statistics.median(times["torchrun"])
    for name, samples in times.items():
        factor = baseline / statistics.median(samples)
        print(f"{name:17} {spread(samples):34} s   {factor:5.1f} times as fast as torchrun")
    gain = statistics.median(times["spawn, first"]) / statistics.median(times["spawn, later"])
    print(f"With spawn, later launches are {gain:.0f} times as fast as the first.")


if __name__ == "__main__":
    main()
