"""Start one run of a script under the recorder, and collect what its ranks reported."""

import itertools
import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from everyrank._compare import files
from everyrank._compare.records import ENOUGH, VARIABLE, Facts, Orders, Rank, Run, Step
from everyrank._launch.scripts import run_ranks
from everyrank._watch.channel import FolderChannel
from everyrank._watch.inside.settings import Settings

# Compiled code skips the hooks, and TF32 would round a float32 run like a float16 one.
_PLAIN = {"TORCH_COMPILE_DISABLE": "1", "TORCHDYNAMO_DISABLE": "1", "NVIDIA_TF32_OVERRIDE": "0"}
# After one rank is stopped, the others get this long to report the step that they are in.
_GRACE_SECONDS = 2.0


class Script(NamedTuple):
    name: str
    command: Sequence[str]


def record(
    script: Script, orders: Orders, variables: Mapping[str, str], start: Callable[..., Any]
) -> Run:
    folder, ranks = Path(orders.folder), range(orders.size)
    channel = FolderChannel(folder)
    files.prepare(folder)
    (temporary := folder / "t").mkdir()  # A short name: sockets are made in it.
    environ = {**os.environ, **_PLAIN, **variables, "TMPDIR": str(temporary)}
    environ |= {VARIABLE: msgspec.json.encode(orders).decode(), "PYTHONUNBUFFERED": "1"}
    environ = Settings(guest="everyrank._compare.inside").added_to(environ)
    deadline = math.inf

    def is_over() -> bool:
        nonlocal deadline
        if any(channel.has(f"{rank}.stopped") for rank in ranks):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        return channel.has_all(ENOUGH, ranks) or time.monotonic() > deadline

    def start_rank(command: Sequence[str], env: dict[str, str]) -> Any:
        # Each rank orders a set of strings in a way of its own, and each run as the run before.
        env = {"PYTHONHASHSEED": str(int(env["RANK"]) + 1)} | env
        with (folder / f"{env['RANK']}.output").open("ab") as output:
            return start(command, env=env, stdin=subprocess.DEVNULL, stdout=output)

    try:
        status = run_ranks(script.command, environ, orders.size, is_over, start_rank)
    finally:
        files.clean_up(folder)
    if status in (130, 143):
        raise KeyboardInterrupt
    run = Run(script.name, [_read(channel, rank) for rank in ranks])
    run.output = (folder / "0.output").read_bytes()
    run.stopped = next(iter(channel.gather("stopped", ranks, str).values()), "")
    if status and not run.stopped:
        run.failure = f"failed with status {status}"
        last = run.output.decode(errors="replace").splitlines()[-10:]
        print("".join(f"{line}\n" for line in last), end="", file=sys.stderr)
    shutil.rmtree(folder, ignore_errors=True)
    return run


def _read(channel: FolderChannel, rank: int) -> Rank:
    steps: list[Step] = []
    for number in itertools.count():
        if (step := channel.read(f"{rank}.step{number}", Step)) is None:
            break
        steps.append(step)
    return Rank(channel.read(f"{rank}.facts", Facts) or Facts(), steps, channel.has(f"{rank}.drew"))
