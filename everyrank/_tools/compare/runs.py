"""Start one run of a script under the recorder, and collect what its ranks reported."""

import itertools
import math
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from everyrank._base.channel import FolderChannel
from everyrank._guard.settings import Settings
from everyrank._launch.scripts import run_ranks
from everyrank._tools.compare import shards
from everyrank._tools.compare.confine import Confinement, View, remove
from everyrank._tools.compare.output import Logs, Progress
from everyrank._tools.compare.records import ENOUGH, VARIABLE, Facts, Orders, Rank, Run, Step
from everyrank._tools.watch import watching

# Compiled code skips the hooks, and TF32 would round a float32 run like a float16 one.
_PLAIN = {"TORCH_COMPILE_DISABLE": "1", "TORCHDYNAMO_DISABLE": "1", "NVIDIA_TF32_OVERRIDE": "0"}
# After one rank is stopped, the others get this long to report the step that they are in.
_GRACE_SECONDS = 2.0


class Script(NamedTuple):
    name: str
    command: Sequence[str]


@dataclass
class Runner:
    """What the runs of one comparison share."""

    scratch: Path
    confinement: Confinement
    progress: Progress
    start: Callable[..., Any] = subprocess.Popen
    variables: dict[str, str] = field(default_factory=dict)

    def record(self, script: Script, orders: Orders) -> Run:
        # Sockets are made in the temporary folder, and macOS allows their paths 104 bytes.
        folder, temporary = Path(orders.folder), self.scratch / "t"
        for each in (folder, temporary):
            each.mkdir()
        try:
            channel, logs = FolderChannel(folder), Logs(folder, orders.size)
            with self.confinement(self.scratch, script.command) as view:
                environ = {**os.environ, **_PLAIN, **view.environ, **self.variables}
                environ |= {VARIABLE: msgspec.json.encode(orders).decode()}
                environ |= {"TMPDIR": str(temporary), "PYTHONUNBUFFERED": "1"}
                status = self._run(view, environ, channel, logs)
            if status in (130, 143):
                raise KeyboardInterrupt
            return _collect(script.name, channel, logs, status, view)
        finally:
            for each in (folder, temporary):
                remove(each)

    def _run(self, view: View, environ: dict[str, str], channel: FolderChannel, logs: Logs) -> int:
        ranks, deadline = range(len(logs.outputs)), math.inf

        def is_over() -> bool:
            nonlocal deadline
            logs.pass_on_ours(self.progress)
            if any(channel.has(f"{rank}.stopped") for rank in ranks):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
            return channel.has_all(ENOUGH, ranks) or time.monotonic() > deadline

        def start_rank(command: Sequence[str], env: dict[str, str], **options: Any) -> Any:
            rank = int(env["RANK"])
            # Each rank orders a set of strings in a way of its own, and each run as the run before.
            env = {"PYTHONHASHSEED": str(rank + 1)} | env
            with logs.outputs[rank].open("ab") as output, logs.errors[rank].open("ab") as errors:
                options |= {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": errors}
                return self.start(
                    command, env=env, cwd=view.folder, preexec_fn=view.enter, **options
                )

        environ = watching(environ, Settings(guest="everyrank._tools.compare.inside"))
        status = run_ranks([*view.prefix, *view.command], environ, len(ranks), is_over, start_rank)
        logs.pass_on_ours(self.progress)
        return status


def _collect(name: str, channel: FolderChannel, logs: Logs, status: int, view: View) -> Run:
    ranks = range(len(logs.outputs))
    run = Run(name, [_read(channel, rank) for rank in ranks], logs.outputs[0].read_bytes())
    shards.put_together(run.ranks)
    run.stopped = next(iter(channel.gather("stopped", ranks, str).values()), "")
    run.last_lines = logs.last_lines().replace(view.root, "")
    if status and not run.stopped and not any(rank.facts.ran_dry for rank in run.ranks):
        run.failure = f"failed with status {status}"
    return run


def _read(channel: FolderChannel, rank: int) -> Rank:
    found = Rank(channel.read(f"{rank}.facts", Facts) or Facts(), [], channel.has(f"{rank}.drew"))
    steps = (channel.read(f"{rank}.step{number}", Step) for number in itertools.count())
    while step := next(steps):
        (found.later if step.after_cut else found.steps).append(step)
    return found
