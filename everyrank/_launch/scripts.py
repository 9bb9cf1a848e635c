"""Start a script on several ranks of this machine, as torchrun would, but on loopback only."""

import contextlib
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psutil

from everyrank._launch.failures import describe_exit
from everyrank._launch.processes import loopback_interface

# After one rank has failed, the others get this long to say what they saw of it.
_GRACE_SECONDS = 6.0


def run_ranks(
    command: Sequence[str],
    environ: Mapping[str, str],
    size: int,
    until: Callable[[], bool] = bool,
    start: Callable[..., Any] = subprocess.Popen,
) -> int:
    """Return the exit status of the first rank to fail, as a shell would give it.

    The ranks are ended as soon as ``until`` holds.
    """
    listener = socket.create_server(("127.0.0.1", 0), backlog=2 * size + 128)
    port = listener.getsockname()[1]
    shared = _defaults(size) | dict(environ) | _as_torchrun(size, port)
    ranks: list[subprocess.Popen[bytes]] = []

    def pass_on(*_: object) -> None:
        for process in ranks:
            process.terminate()

    # Ctrl-C reaches the ranks by itself. They decide what it means.
    handlers = {
        signal.SIGINT: signal.signal(signal.SIGINT, lambda *_: None),
        signal.SIGTERM: signal.signal(signal.SIGTERM, pass_on),
    }
    try:
        for rank in map(str, range(size)):
            own = {"RANK": rank, "LOCAL_RANK": rank, "ROLE_RANK": rank}
            ranks.append(start(command, env=shared | own))
        import torch.distributed as dist  # Only now, while the ranks import it too.

        store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )  # fmt: skip
        status = _wait(ranks, until)
        del store
        return status
    finally:
        _end(ranks)
        listener.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _defaults(size: int) -> dict[str, str]:
    threads = max(1, (psutil.cpu_count(logical=False) or 1) // size)
    interface = loopback_interface()
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME") if interface else ()
    return {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"} | dict.fromkeys(
        names, interface or ""
    )


def _as_torchrun(size: int, port: int) -> dict[str, str]:
    """Lightning, Accelerate and DeepSpeed each look for some of these."""
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size))
    return sizes | {
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def _wait(ranks: list[subprocess.Popen[bytes]], until: Callable[[], bool]) -> int:
    status, deadline = 0, float("inf")
    while time.monotonic() < deadline and not until():
        codes = [process.poll() for process in ranks]
        failed = [(code, rank) for rank, code in enumerate(codes) if code]
        if failed and not status:
            code, rank = min(failed)  # A signal comes before what follows from it.
            status, deadline = code if code > 0 else 128 - code, time.monotonic() + _GRACE_SECONDS
            if code < 0 and -code not in (signal.SIGINT, signal.SIGTERM):
                what = describe_exit(rank, code, "").what
                print(f"everyrank: Rank {rank} {what}", file=sys.stderr, flush=True)
        if None not in codes:
            break
        time.sleep(0.1)
    return status


def _end(ranks: list[subprocess.Popen[bytes]]) -> None:
    live = [psutil.Process(process.pid) for process in ranks if process.poll() is None]
    for process in [child for rank in live for child in (rank, *rank.children(recursive=True))]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for rank in ranks:
        rank.wait()
