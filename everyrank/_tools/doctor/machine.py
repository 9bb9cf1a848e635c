"""The limits of this machine that stop ranks and data loaders."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from everyrank._launch.limits import available_memory
from everyrank._tools.doctor.report import Report, count

SHARED_MEMORY = Path("/dev/shm")
_ENOUGH_SHARED_BYTES = 256 << 20  # Docker's default is 64 MiB.
_ENOUGH_FILES = 1024  # Linux's usual default. macOS's is 256.


def check(report: Report) -> None:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    report.facts["Machine"] = f"{count(cores, 'core')}, {available_memory() / 1e9:.1f} GB free"
    _check_temporary_folder(report)
    _check_shared_memory(report)
    _check_open_files(report)


def why_unwritable(folder: str | Path) -> str | None:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(bytes(4096))  # A full disk still lets an empty file be made.
    except OSError as error:
        return error.strerror or str(error)
    return None


def _check_temporary_folder(report: Report) -> None:
    fix = "Set TMPDIR to a writable folder on a local disk."
    try:
        used = tempfile.gettempdir()
    except OSError as error:
        report.problem(f"Ranks meet in a temporary folder. {error.strerror}.", fix, blocks=True)
        return
    chosen = os.environ.get("TMPDIR") or used
    if reason := why_unwritable(chosen):
        fallback = f" Python falls back to {used}, but not every library does."
        report.problem(
            f"TMPDIR={chosen} can't be written to ({reason}).{fallback * (chosen != used)}", fix
        )


def _check_shared_memory(report: Report) -> None:
    if not os.path.isdir(SHARED_MEMORY):
        return
    free = shutil.disk_usage(SHARED_MEMORY).free
    reason = why_unwritable(SHARED_MEMORY)
    if reason or free < _ENOUGH_SHARED_BYTES:
        state = f"can't be written to ({reason})" if reason else f"has {free >> 20} MiB free"
        report.warn(
            f"{SHARED_MEMORY} {state}. DataLoader workers and NCCL pass tensors through it, and "
            "fail with 'Bus error' or 'No space left on device' when it fills.",
            "Start a Docker container with --shm-size=8g; in Kubernetes, mount an emptyDir with "
            "medium Memory there. Otherwise, delete what your dead jobs left in it.",
        )


def _check_open_files(report: Report) -> None:
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _ENOUGH_FILES:
        report.warn(
            f"A process may open only {soft} files. Each connection to a peer and each tensor from "
            "a DataLoader worker counts, so larger jobs fail with 'Too many open files'.",
            f"The hard limit is {hard}: have an administrator raise it (Docker: --ulimit nofile)."
            if 0 <= hard < _ENOUGH_FILES
            else f"Run `ulimit -n {min(hard, 4096) if hard > 0 else 4096}` in this shell.",
        )
