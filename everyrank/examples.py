"""Show and run the files of the course's ``examples`` folder, as a reader would in a terminal."""

import ast
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from everyrank._lessons import ROOT

__all__ = ["path", "run", "show"]

_PROGRAMS = {
    "python": [],
    "everyrank": ["-m", "everyrank"],
    "pytest": ["-m", "pytest"],
    # Left to itself, torchrun --standalone listens at the host's name, which may not resolve.
    "torchrun": ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"],
}
_OF_A_JOB = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_")
_OF_A_LAUNCHER = ("TORCHELASTIC_", "SLURM_", "OMPI_", "PMIX_")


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


def run(command: str, folder: str | os.PathLike[str] | None = None, status: int = 0) -> str:
    """Run a ``python``, ``torchrun``, ``pytest`` or ``everyrank`` command, and return its output.

    It runs in ``folder``, or else in an empty one. A word such as ``examples/train.py`` names that
    example. The command is no part of a job that this process may be in. If it ends with another
    ``status``, the error holds its output.
    """
    if folder is None:
        with tempfile.TemporaryDirectory() as empty:
            return run(command, empty, status)
    program, *words = shlex.split(command)
    if program not in _PROGRAMS:
        raise ValueError(f"The command must begin with {' or '.join(_PROGRAMS)}, not {program!r}.")
    words = [str(path(w.partition("/")[2])) if w.startswith("examples/") else w for w in words]
    environ = {k: v for k, v in os.environ.items() if not k.startswith(_OF_A_JOB + _OF_A_LAUNCHER)}
    done = subprocess.run(
        [sys.executable, *_PROGRAMS[program], *words],
        cwd=folder,
        env=environ | {"PYTHONIOENCODING": "utf-8"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode != status:
        raise RuntimeError(
            f"`{command}` ended with status {done.returncode}:\n{done.stdout}{done.stderr}"
        )
    return done.stdout
