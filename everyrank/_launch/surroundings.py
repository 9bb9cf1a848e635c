"""The state of the caller's process that its ranks share, as a child process would."""

import locale
import os
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from typing import Any, Self

import psutil

from everyrank._base.errors import working_folder

# With one of these, OpenMP pins the thread that asks, whose cores are then not the process's.
_PINNING = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
_ONE_IN_EACH_PROCESS = {
    "numpy.random.mtrand": ["_rand"],
    "os": ["environ"],
    "random": ["_inst"],
    "sys": ["argv", "modules", "path", "stderr", "stdin", "stdout"],
    "torch": ["default_generator"],
}


@dataclass(frozen=True)
class Surroundings:
    """What a rank can take on after it has started."""

    environ: dict[str, str]
    cwd: str
    path: list[str]
    argv: list[str]
    warning_filters: list[Any]
    umask: int
    locale: str
    recursion_limit: int
    temporary_folder: str | None

    @classmethod
    def here(cls, environ: dict[str, str]) -> Self:
        os.umask(umask := os.umask(0o077))
        return cls(
            environ=environ,
            cwd=working_folder(),
            path=sys.path,
            argv=sys.argv,
            # A filter on another library's class would make every rank import that library.
            warning_filters=[f for f in warnings.filters if f[2].__module__ == "builtins"],
            umask=umask,
            locale=locale.setlocale(locale.LC_ALL),
            recursion_limit=sys.getrecursionlimit(),
            temporary_folder=tempfile.tempdir,
        )

    def adopt(self) -> None:
        os.environ.clear()
        os.environ.update(self.environ)
        os.chdir(self.cwd)
        sys.path[:], sys.argv[:] = self.path, self.argv
        warnings.resetwarnings()
        warnings.filters.extend(self.warning_filters)  # type: ignore[attr-defined]
        os.umask(self.umask)
        locale.setlocale(locale.LC_ALL, self.locale)
        sys.setrecursionlimit(self.recursion_limit)
        tempfile.tempdir = self.temporary_folder
        if sys.platform != "win32":
            time.tzset()


def inherited() -> list[Any]:
    """Read what a process may be unable to set, and so has to get from the one that starts it."""
    found: list[Any] = [psutil.Process().nice()]
    if sys.platform != "win32":
        import resource

        limits = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]
        found += [os.geteuid(), os.getegid(), *map(resource.getrlimit, limits)]
    if hasattr(os, "sched_getaffinity") and not any(name in os.environ for name in _PINNING):
        found.append(os.sched_getaffinity(os.getpid()))
    return found


def process_wide() -> dict[int, tuple[str, str]]:
    """Name, by id, the objects that mean a rank's own there.

    After ``from random import random``, a copy would give every rank the same numbers.
    """
    return {
        id(value): (module, name)
        for module, names in _ONE_IN_EACH_PROCESS.items()
        for name in names
        if (value := getattr(sys.modules.get(module), name, None)) is not None
    }
