"""Show and run the files of the course's ``examples`` folder, as a reader would in a terminal."""

import ast
import contextlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from everyrank._base.launchers import outside_any_job
from everyrank._base.lessons import ROOT
from everyrank._launch.processes import kill_rank, on_loopback

__all__ = ["load", "path", "run", "run_together", "show"]

_PROGRAMS = {
    "python": [],
    "everyrank": ["-m", "everyrank"],
    "pytest": ["-m", "pytest", "--color=no"],
    "torchrun": ["-m", "everyrank._launch.torchrun"],
}


def path(name: str) -> Path:
    """Return where an example is, in a clone or in the installed course."""
    if not (found := ROOT / "examples" / name).exists():
        names = ", ".join(sorted(each.name for each in found.parent.glob("[!_.]*")))
        raise FileNotFoundError(f"There is no example named {name!r}. Choose from: {names}")
    return found


def show(name: str, *definitions: str) -> None:
    """Print an example, or only its functions and classes of the given names."""
    text = path(name).read_text(encoding="utf-8")
    if definitions:
        lines, found = text.splitlines(keepends=True), {}
        for node in ast.parse(text).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                first = min(part.lineno for part in (node, *node.decorator_list))
                found[node.name] = "".join(lines[first - 1 : node.end_lineno])
        if missing := [each for each in definitions if each not in found]:
            raise ValueError(f"{name} has no {missing[0]!r}. Choose from: {', '.join(found)}")
        text = "\n\n".join(found[each] for each in definitions)
    print(text, end="")


def load(name: str) -> ModuleType:
    """Import an example, so that a lesson and its ranks can call its functions."""
    file = path(name)
    # It stays out of sys.modules, so that launch sends ranks its code and not only its name.
    module = ModuleType(file.stem)
    exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


def run(command: str, folder: str | os.PathLike[str] | None = None, status: int = 0) -> str:
    """Run a ``python``, ``torchrun``, ``pytest`` or ``everyrank`` command, and return its output.

    It runs in ``folder``, or else in an empty one. A word such as ``examples/train.py`` names that
    example. As in a shell, ``NAME=value`` at the start sets a variable, and ``2>&1`` at the end
    adds the standard error to the output. The command is no part of a job that this process may be
    in, and listens on loopback alone, as a terminal's ``torchrun`` does not. On Linux that
    forks its workers, to spare them the import of PyTorch. If the command ends with another
    ``status``, the error holds its output.
    """
    if folder is None:
        with tempfile.TemporaryDirectory() as empty:
            return run(command, empty, status)
    return run_together({Path(folder): command}, status)[0]


def run_together(commands: Mapping[Path, str], status: int = 0) -> list[str]:
    """Like :func:`run`, for a command in each of several folders, all at once.

    When one ends with another ``status``, the rest are stopped.
    """
    with contextlib.ExitStack() as stack:
        started = [_Command(command, folder, stack) for folder, command in commands.items()]
        waiting = started.copy()
        while waiting:
            time.sleep(0.02)
            for ended in [each for each in waiting if each.process.poll() is not None]:
                if ended.process.returncode != status:
                    raise RuntimeError(
                        f"`{ended.text}` ended with status {ended.process.returncode}:\n"
                        f"{ended.read('out')}{ended.read('err')}"
                    )
                waiting.remove(ended)
        return [each.read("out") for each in started]


class _Command:
    """A process that is stopped, and whose logs are deleted, when ``stack`` closes."""

    def __init__(self, text: str, folder: Path, stack: contextlib.ExitStack) -> None:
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
        words = [str(path(w.partition("/")[2])) if w.startswith("examples/") else w for w in words]
        # Files, because a pipe that nobody is reading would fill up and stall the command.
        with (self.logs / "out").open("ab") as out, (self.logs / "err").open("ab") as err:
            self.process = subprocess.Popen(
                [sys.executable, *_PROGRAMS[program], *words],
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
