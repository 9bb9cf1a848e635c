"""What every way of confining a run hands back, and what they share."""

import ctypes
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

SHARED_MEMORY = Path("/dev/shm")


class Unavailable(Exception):
    """This system can't confine a run in that way."""


class View(NamedTuple):
    """How to start a process so that it is confined."""

    command: Sequence[str]
    folder: str
    environ: Mapping[str, str] = {}
    prefix: Sequence[str] = ()
    """Words to put before the command."""
    enter: Callable[[], None] | None = None
    """To be called in the new process, before it runs the command."""
    root: str = ""
    """What the view puts before the user's own paths."""


def named_path(word: str) -> str | None:
    """The file or folder that an argument such as ``/runs/1`` or ``--out=../runs`` may name."""
    text = word.partition("=")[2] if "=" in word and not os.path.exists(word) else word
    in_a_folder = os.path.dirname(text) not in ("", os.sep) and os.path.isdir(os.path.dirname(text))
    return text if in_a_folder or (text != os.sep and os.path.exists(text)) else None


def is_kernels(path: Path) -> bool:
    return any(map(path.is_relative_to, ("/dev", "/proc", "/sys")))


def places(command: Sequence[str]) -> list[Path]:
    """Where a script is most likely to write: here, beside itself, and where its arguments say."""
    paths = [Path(os.path.realpath(path)) for path in map(named_path, command[1:]) if path]
    paths = [path for path in paths if not is_kernels(path) or path.is_relative_to(SHARED_MEMORY)]
    return [Path.cwd(), *(path.parent if path.suffix == ".py" else path for path in paths)]


def remove(folder: Path) -> None:
    """Remove a folder in scratch space, whatever its permissions. No link is followed."""
    for parent, names, _ in os.walk(folder):
        for name in names:
            if not (inner := Path(parent, name)).is_symlink():
                inner.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def libc(name: str, *args: int | bytes | None) -> int:
    """Make a call that Python's ``os`` lacks."""
    function = getattr(ctypes.CDLL(None, use_errno=True), name)
    result = function(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return int(result)
