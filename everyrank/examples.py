"""Show and run the files of the course's ``examples`` folder, as a reader would in a terminal."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

from everyrank._lessons import ROOT

__all__ = ["path", "run", "show"]

_OF_A_JOB = ("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_")
_OF_A_LAUNCHER = ("TORCHELASTIC_", "SLURM_", "OMPI_", "PMIX_")


def path(name: str) -> Path:
    """Return where an example is, in a clone or in the installed course."""
    if not (found := ROOT / "examples" / name).exists():
        names = ", ".join(sorted(each.name for each in found.parent.glob("[!_.]*")))
        raise FileNotFoundError(f"There is no example named {name!r}. Choose from: {names}")
    return found


def show(name: str) -> None:
    """Print an example."""
    print(path(name).read_text(encoding="utf-8"), end="")


def run(command: str, folder: str | os.PathLike[str], status: int = 0) -> str:
    """Run a ``python`` or ``everyrank`` command in ``folder``, and return what it printed.

    A word such as ``examples/train.py`` names that example. The command is no part of a job that
    this process may be in. If it ends with another ``status``, the error holds its output.
    """
    program, *words = shlex.split(command)
    if program not in ("python", "everyrank"):
        raise ValueError(f"The command must begin with python or everyrank, not {program!r}.")
    words = [str(path(w.partition("/")[2])) if w.startswith("examples/") else w for w in words]
    environ = {k: v for k, v in os.environ.items() if not k.startswith(_OF_A_JOB + _OF_A_LAUNCHER)}
    done = subprocess.run(
        [sys.executable, *["-m", program] * (program != "python"), *words],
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
