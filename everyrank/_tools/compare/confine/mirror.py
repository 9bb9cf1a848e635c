"""A stand-in for the file system, in scratch space: copies of a few folders, and links to the rest.

A link can be read, removed and replaced, but what it points to stays out of the sandbox's reach.
"""

import contextlib
import os
import shutil
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path

from everyrank._tools.compare.confine.view import is_kernels

# For each place. Nearer entries come first, and what doesn't fit is linked.
MOST_ENTRIES = 5000
_SMALL_FILE = 1 << 16
_NEVER_WRITTEN = {".git", ".venv", "venv", "node_modules", "site-packages"}


def inside(root: Path, path: str | Path) -> str:
    return str(root / Path(os.path.realpath(path)).relative_to("/"))


def mirror(root: Path, room: Mapping[Path, int]) -> None:
    """Copy each place below ``root``, with as many bytes of large files as ``room`` gives it."""
    bytes_left, entries_left = dict(room), dict.fromkeys(room, MOST_ENTRIES)
    on_the_way = {parent for place in room for parent in (place, *place.parents)}
    scratch = root.parent.resolve()
    waiting: deque[tuple[Path, Path | None]] = deque([(Path("/"), None)])
    while waiting:
        path, place = waiting.popleft()
        copy, place = root / path.relative_to("/"), path if path in room else place
        if not (place or path in on_the_way) or path == scratch or is_kernels(path):
            copy.symlink_to(path)
        elif path.is_symlink():
            target = path.readlink()
            copy.symlink_to(root / target.relative_to("/") if target.is_absolute() else target)
        elif path.is_dir():
            entries = _entries(path, on_the_way)
            fits = place and len(entries) <= entries_left[place]
            if path in on_the_way or (fits and path.name not in _NEVER_WRITTEN):
                copy.mkdir()
                waiting.extend((entry, place) for entry in entries)
                if place:
                    entries_left[place] -= len(entries)
            else:
                copy.symlink_to(path)
        elif place and _copied(path, copy, max(bytes_left[place], _SMALL_FILE)):
            bytes_left[place] -= copy.stat().st_size
        else:
            copy.symlink_to(path)


def _entries(folder: Path, on_the_way: Collection[Path]) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:  # A folder may let us pass without showing what it holds.
        return [path for path in on_the_way if path.parent == folder and os.path.lexists(path)]


def _copied(file: Path, copy: Path, most: int) -> bool:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if file.is_file() and file.stat().st_size <= most:
            shutil.copy2(file, copy)
    return copy.exists()
