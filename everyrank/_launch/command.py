"""One command of a terminal's, run as a process that stays on loopback."""

import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from everyrank._base.launchers import outside_any_job
from everyrank._launch.processes import kill_rank, on_loopback

_PROGRAMS = {
    "python": [],
    "everyrank": ["-m", "everyrank"],
    "pytest": ["-m", "pytest", "--color=no"],
    "torchrun": ["-m", "everyrank._launch.torchrun"],
}


class Command:
    """A process that is stopped, and whose logs are deleted, when ``stack`` closes.

    Each of its arguments goes through ``locate``, which may give it a path.
    """

    def __init__(
        self, text: str, folder: Path, stack: contextlib.ExitStack, locate: Callable[[str], str]
    ) -> None:
        self.text = text
        self.logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        words, environ = shlex.split(text), _environment(self.logs)
        while words and (setting := re.fullmatch(r"(\w+)=(.*)", words[0])):
            environ[setting[1]] = setting[2]
            del words[0]
        if merged := words[-1:] == ["2>&1"]:
            del words[-1]
        program, *words = words or [""]
        if program not in _PROGRAMS:
            choices = " or ".join(_PROGRAMS)
            raise ValueError(f"The command must begin with {choices}, not {program!r}.")
        # Files, because a pipe that nobody is reading would fill up and stall the command.
        with (self.logs / "out").open("ab") as out, (self.logs / "err").open("ab") as err:
            self.process = subprocess.Popen(
                [sys.executable, *_PROGRAMS[program], *map(locate, words)],
                cwd=folder,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out if merged else err,
            )
        stack.enter_context(self.process)
        stack.callback(self.stop)

    def stop(self) -> None:
        if sys.platform == "win32" and self.process.poll() is None:
            kill_rank(self.process.pid)  # There terminate is a kill, which would orphan the ranks.
        self.process.terminate()  # Unlike a kill, this lets torchrun stop its ranks.

    def read(self, stream: str) -> str:
        return (self.logs / stream).read_text(encoding="utf-8", errors="replace")


def _environment(logs: Path) -> dict[str, str]:
    environ = outside_any_job(os.environ) | on_loopback()
    # Without PET_LOG_DIR, which is its --log-dir, torchrun leaves a folder behind at every run.
    return environ | {"PYTHONIOENCODING": "utf-8", "PET_LOG_DIR": str(logs)}
