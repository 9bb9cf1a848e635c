"""Linux: a private mount namespace, in which a layer of scratch space lies over the user's files.

The script may write, rename and delete as it likes, and reads back what it did. What no layer
covers is read-only. A short-lived process makes the namespace, and each rank then joins it.
"""

import contextlib
import json
import os
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from everyrank._tools.compare.confine.view import (
    SHARED_MEMORY,
    Unavailable,
    View,
    libc,
    places,
    remove,
)

# A layer would cut off the sockets and devices in these, and scripts have nothing to write there.
_SYSTEM = ("/boot", "/dev", "/etc", "/proc", "/run", "/snap", "/sys", "/usr", "/var")
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _PRIVATE = 0x1000, 0x4000, 0x40000
_MOUNT_SETATTR, _AT_CWD, _AT_RECURSIVE = 442, -100, 0x8000


@contextlib.contextmanager
def view(scratch: Path, command: Sequence[str]) -> Iterator[View]:
    with contextlib.ExitStack() as stack:
        (layers := scratch / "layers").mkdir()
        stack.callback(remove, layers)
        spaces = _namespaces(layers, [*places(command), Path.home().resolve()])
        for space in spaces:
            stack.callback(os.close, space)
        folder = os.getcwd()

        def enter() -> None:
            for space in spaces:
                libc("setns", space, 0)
            os.chdir(folder)

        yield View(command, folder, enter=enter)


def _namespaces(layers: Path, wanted: list[Path]) -> list[int]:
    """Return handles, which keep the namespaces alive."""
    package = str(Path(__file__).parents[4])
    code = f"import sys; sys.path.append({package!r}); import {__name__} as m; m.serve()"
    pipe = subprocess.PIPE
    words = [sys.executable, "-P", "-c", code, str(layers), *map(str, wanted)]
    with subprocess.Popen(words, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as maker:
        assert maker.stdout and maker.stderr
        if not (kinds := maker.stdout.readline()):
            why = maker.stderr.read().strip().rpartition("\n")[2]
            raise Unavailable(f"it allows no overlay mount ({why})")
        return [os.open(f"/proc/{maker.pid}/ns/{kind}", os.O_RDONLY) for kind in json.loads(kinds)]


# The rest runs in the process that makes the namespace.


def serve() -> None:
    layers, *wanted = map(Path, sys.argv[1:])
    # Owners come first: in a user namespace, all other users look alike.
    here, is_mine, tops = wanted[0], _is_mine(wanted[0]), set(map(_own_top, wanted))
    try:
        privileged = _unshare()
        _cover_all(layers.resolve(), tops, privileged)
        if os.statvfs(here).f_flag & os.ST_RDONLY or not (privileged or is_mine):
            raise OSError("none can be laid over the current folder")
    except OSError as error:
        sys.exit(error.strerror or str(error))
    print(json.dumps(["mnt"] if privileged else ["user", "mnt"]), flush=True)
    sys.stdin.read()


def _unshare() -> bool:
    """Return whether this took no user namespace."""
    uid, gid, privileged = os.geteuid(), os.getegid(), True
    try:
        libc("unshare", _NEW_MOUNTS)
    except PermissionError:
        privileged = False
        libc("unshare", _NEW_USERS | _NEW_MOUNTS)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
        Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    _mount("none", "/", flags=_RECURSIVE | _PRIVATE)  # Or the rest would reach the whole machine.
    return privileged


def _cover_all(layers: Path, tops: set[Path], privileged: bool) -> None:
    scratch = layers.parent
    points = {Path(mount.mountpoint) for mount in psutil.disk_partitions(all=True)}
    folders = _folders_to_cover(points, tops)
    _mount(scratch, scratch, flags=_BIND)
    _set_read_only("/", True)
    for writable in (scratch, "/proc"):
        _set_read_only(writable, False)
    # Each layer hides what is below it, so all is named by handles that were opened before.
    originals = {path: _handle(path) for path in folders | points if os.path.exists(path)}
    kept, on_disk = _handle(scratch), _handle(layers)
    (layers / "memory").mkdir()
    _mount("tmpfs", layers / "memory", "tmpfs")
    in_memory = _handle(layers / "memory")
    covered: list[Path] = []
    for number, (path, original) in enumerate(sorted(originals.items())):
        # A container's disk is often an overlay itself, and then can't hold a layer.
        stores = [in_memory] if path == SHARED_MEMORY else [on_disk, in_memory]
        hidden = any(map(path.is_relative_to, covered))
        if hidden and path not in points and (privileged or path not in tops):
            continue
        if path in folders and any(
            _cover(path, original, Path(store, str(number)), privileged) for store in stores
        ):
            covered.append(path)
        elif hidden and path in points:
            _mount(original, path, flags=_BIND | _RECURSIVE)
    _mount(kept, scratch, flags=_BIND)


def _folders_to_cover(points: set[Path], tops: set[Path]) -> set[Path]:
    """Without privilege, a folder with a mount in it can't be covered. Its other folders can."""
    users = {point for point in points if not any(map(point.is_relative_to, _SYSTEM))}
    found = {*users, *tops, SHARED_MEMORY}
    for parent in {Path("/"), *(parent for point in users for parent in point.parents)}:
        with contextlib.suppress(OSError):
            found |= {path for path in parent.iterdir() if str(path) not in _SYSTEM}
    return {path for path in found - {Path("/")} if os.path.isdir(path) and not path.is_symlink()}


def _own_top(path: Path) -> Path:
    """Without privilege, nothing can be written below another user's folder inside a layer."""
    while str(path.parent) not in ("/", *_SYSTEM):
        if os.path.isdir(path) and not _is_mine(path.parent):
            break
        path = path.parent
    return path


def _is_mine(path: Path) -> bool:
    with contextlib.suppress(OSError):
        return ((status := path.stat()).st_uid, status.st_gid) == (os.geteuid(), os.getegid())
    return False


def _cover(path: Path, original: str, layer: Path, privileged: bool) -> bool:
    for part in ("upper", "work"):
        (layer / part).mkdir(parents=True)
    # Only with redirect_dir, which takes privilege, can a folder that was there be renamed.
    extra = "redirect_dir=on" if privileged else "userxattr"
    options = f"lowerdir={original},upperdir={layer}/upper,workdir={layer}/work,{extra}"
    try:
        _mount("overlay", path, "overlay", options=options)
    except OSError:
        return False
    return True


def _handle(path: Path) -> str:
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _mount(
    source: str | Path, target: str | Path, kind: str = "", flags: int = 0, options: str = ""
) -> None:
    words = map(os.fsencode, (source, target, kind))
    libc("mount", *words, flags, options.encode() or None)


def _set_read_only(path: str | Path, read_only: bool) -> None:
    """It is set for every mount below ``path`` too, and cleared for that one alone."""
    change = struct.pack("4Q", read_only, not read_only, 0, 0)
    where = _AT_CWD, os.fsencode(path), _AT_RECURSIVE * read_only
    libc("syscall", _MOUNT_SETATTR, *where, change, len(change))
