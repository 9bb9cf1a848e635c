"""Run several tasks at once, each with a folder, a time limit and processes of its own."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from everyrank._base.channel import wait_until
from everyrank._base.lessons import WRONG
from everyrank._launch.processes import is_alive, kill_rank
from everyrank._launch.server import python_command
from everyrank._tools.doctor.course.results import Result, read_launches
from everyrank._tools.doctor.course.tasks import Task

_TAIL_LINES, _TAIL_CHARACTERS = 40, 4000


def run(
    tasks: list[Task], jobs: int, threads: int, limit: float, ended: Callable[[Result], None]
) -> None:
    """Start the tasks in order, and pass each result to ``ended``. Ctrl-C makes it return early."""
    waiting = list(enumerate(tasks))
    running: list[_Run] = []
    with (
        _noting_signals() as stop,
        tempfile.TemporaryDirectory(prefix="everyrank-", ignore_cleanup_errors=True) as root,
    ):
        try:
            while (waiting or running) and not stop:
                if waiting and len(running) < jobs:
                    number, task = waiting.pop(0)
                    if task.obstacle:
                        ended(Result(task.name, "skipped", task.obstacle))
                    else:
                        # A short name, since the path of a socket in it may have only 104 bytes.
                        running.append(_Run(task, Path(root, str(number)), threads))
                    continue
                time.sleep(0.25)
                for each in list(running):
                    if result := each.poll(limit):
                        running.remove(each)
                        ended(result)
        finally:
            for each in running:
                each.end()


class _Run:
    def __init__(self, task: Task, folder: Path, threads: int) -> None:
        self.name, self.began = task.name, time.monotonic()
        self.log, self.notes, work = folder / "log", folder / "launches", folder / "work"
        work.mkdir(parents=True)
        self.notes.touch()
        environ = {
            "OMP_NUM_THREADS": str(threads),  # Otherwise every lesson takes all of the cores.
            **os.environ,
            **dict.fromkeys(("TMPDIR", "EVERYRANK_CACHE"), str(folder)),
            "EVERYRANK_CIFAR10": "generated",
            "EVERYRANK_FIGURES": "",
            "PYTHONIOENCODING": "utf-8",
            "PYTHONUNBUFFERED": "1",
        }
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                python_command(f"{__package__}.observe", str(task.script), str(self.notes)),
                cwd=work,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                # Ctrl-C is for the doctor: a lesson that it reached would count as failed.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),  # Windows
            )
        self.leader = psutil.Process(self.process.pid)
        self.tree = {self.leader}

    def poll(self, limit: float) -> Result | None:
        self._follow()
        code, seconds = self.process.poll(), time.monotonic() - self.began
        if code is None and seconds < limit:
            return None
        self.end()
        lines = self.log.read_text("utf-8", errors="replace").splitlines()
        launches, seconds = read_launches(self.notes), round(seconds, 1)
        if code is None:
            reason = f"still running after {limit:g} s; --timeout allows more"
        elif code:
            reason = f"exit code {code}" if code > 0 else f"killed by signal {-code}"
        elif any(line.startswith(f"{WRONG}. ") for line in lines):  # `check` raises nothing.
            reason = "its exercise's test broke"
        else:
            return Result(self.name, "passed", None, seconds, launches)
        tail = "\n".join(lines[-_TAIL_LINES:])[-_TAIL_CHARACTERS:]
        return Result(self.name, "failed", reason, seconds, launches, tail)

    def end(self) -> None:
        self._follow()
        if sys.platform != "win32":
            kill_rank(self.process.pid)  # Its group, with any orphan too young to have been seen.
        for process in self.tree:
            with contextlib.suppress(psutil.Error):
                process.kill()  # psutil refuses if the id has gone to another process.
        self.process.wait()
        wait_until(lambda: not any(map(is_alive, self.tree)), 10)

    def _follow(self) -> None:
        """Remember descendants: ranks leave our process group, and may outlive their parent."""
        with contextlib.suppress(psutil.Error):
            self.tree.update(self.leader.children(recursive=True))


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    """Collect requests to stop. As exceptions, a second one would cut the cleaning up short."""
    received: list[int] = []
    numbers = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    before = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in numbers
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup
    }
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
