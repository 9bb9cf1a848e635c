"""Start a script on several ranks of this machine, as torchrun would, but on loopback only."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import psutil

from everyrank._base.phrases import name_ranks
from everyrank._launch.failures import describe_exit
from everyrank._launch.processes import on_loopback

# After one rank has failed, the others get this long to say what they saw of it.
_GRACE_SECONDS = 6.0
# Torchrun passes on the same signals, and reads the same variable for how long it then waits.
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_SHUTDOWN_VARIABLE, _SHUTDOWN_SECONDS = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30

_Ranks = list[subprocess.Popen[bytes]]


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
    patience = _shutdown_seconds(environ)
    ranks: _Ranks = []
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096))
        port = listener.getsockname()[1]
        shared = _defaults(size) | dict(environ) | _as_torchrun(size, port)
        received = stack.enter_context(_passing_signals_to(ranks))
        try:
            for rank in map(str, range(size)):
                own = {"RANK": rank, "LOCAL_RANK": rank, "ROLE_RANK": rank}
                ranks.append(start(command, env=shared | own))
            # A rank that outlives the store logs a C++ trace, so that goes after the last rank.
            stack.enter_context(_store(listener))
            return _wait(ranks, until, received, patience)
        finally:
            _kill(ranks)


def _shutdown_seconds(environ: Mapping[str, str]) -> int:
    text = environ.get(_SHUTDOWN_VARIABLE) or str(_SHUTDOWN_SECONDS)
    if not text.isdecimal():
        sys.exit(f"everyrank: {_SHUTDOWN_VARIABLE} must be a whole number of seconds, not {text}.")
    return int(text)


@contextlib.contextmanager
def _store(listener: socket.socket) -> Iterator[object]:
    import torch.distributed as dist  # Only now, while the ranks import it too.

    from everyrank.accelerator import uses_libuv

    store = dist.TCPStore(
        "127.0.0.1",
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=uses_libuv(),
    )
    yield store


def _defaults(size: int) -> dict[str, str]:
    threads = max(1, (psutil.cpu_count(logical=False) or 1) // size)
    return {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"} | on_loopback()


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


@contextlib.contextmanager
def _passing_signals_to(ranks: _Ranks) -> Iterator[list[signal.Signals]]:
    """Yield the signals that have come so far. The ranks decide what they mean."""
    received: list[signal.Signals] = []

    def pass_on(number: int, _: object) -> None:
        received.append(signal.Signals(number))
        _send(ranks, received[-1])

    with contextlib.ExitStack() as undo:
        for number in (each for each in signal.Signals if each.name in _PASSED_ON):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                undo.callback(signal.signal, number, signal.signal(number, pass_on))
        yield received


def _send(ranks: _Ranks, number: signal.Signals) -> None:
    for process in _running(ranks).values():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.name == "posix" and os.getpgid(process.pid) == process.pid:
                os.killpg(process.pid, number)
            # Ctrl-C has reached a rank in our process group, and a second would cut its save short.
            elif number != signal.SIGINT:
                os.kill(process.pid, number)


def _wait(
    ranks: _Ranks, until: Callable[[], bool], received: list[signal.Signals], patience: int
) -> int:
    status, asked = 0, ""
    ask_at = kill_at = math.inf
    while not until():
        running, now = _running(ranks), time.monotonic()
        if not status and (status := _first_failure(ranks)):
            ask_at = now + _GRACE_SECONDS
        if not running:
            break
        if not asked and (received or now > ask_at):
            asked, kill_at = received[0].name if received else "SIGTERM", now + patience
            if not received:
                _say(f"A rank has failed, so SIGTERM goes to {name_ranks(running)}.")
                _send(ranks, signal.SIGTERM)
        if now > kill_at:
            _say(
                f"Killing {name_ranks(running)}, still running {patience} s after {asked}. If a "
                f"save needs longer, set {_SHUTDOWN_VARIABLE} to the seconds, as for torchrun."
            )
            return status or 128 + received[0]
        time.sleep(0.1)
    return status


def _first_failure(ranks: _Ranks) -> int:
    failed = [(code, rank) for rank, process in enumerate(ranks) if (code := process.poll())]
    code, rank = min(failed, default=(0, 0))  # A signal comes before what follows from it.
    if code < 0 and -code not in (signal.SIGINT, signal.SIGTERM):
        _say(f"Rank {rank} {describe_exit(rank, code, '').what}")
    return code if code >= 0 else 128 - code


def _running(ranks: _Ranks) -> dict[int, subprocess.Popen[bytes]]:
    return {rank: process for rank, process in enumerate(ranks) if process.poll() is None}


def _kill(ranks: _Ranks) -> None:
    live = [psutil.Process(process.pid) for process in _running(ranks).values()]
    for process in [child for rank in live for child in (rank, *rank.children(recursive=True))]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    for rank in ranks:
        rank.wait()


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # After SIGHUP there is no terminal.
        print(f"everyrank: {text}", file=sys.stderr, flush=True)
