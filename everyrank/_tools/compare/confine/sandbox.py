"""Linux's Landlock and macOS's ``sandbox-exec``, which refuse every write outside scratch space.

So that the script can still save, it runs in a mirror of the folders that it is likely to use.
"""

import contextlib
import os
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from everyrank._tools.compare.confine.mirror import inside, mirror
from everyrank._tools.compare.confine.view import (
    SHARED_MEMORY,
    Unavailable,
    View,
    libc,
    named_path,
    places,
    remove,
)

_ROOM = 1 << 30
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _NO_NEW_PRIVILEGES = 444, 445, 446, 38
# Landlock's rights. Bits 4 to 14 are to remove, make, move and truncate things.
_WRITE_FILE = 1 << 1
_CHANGE = _WRITE_FILE | sum(1 << bit for bit in range(4, 15))
_PROFILE = """(version 1) (allow default) (deny file-write*)
(allow file-write* (subpath (param "SCRATCH")) (subpath "/dev"))"""


@contextlib.contextmanager
def with_landlock(scratch: Path, command: Sequence[str]) -> Iterator[View]:
    try:
        version = libc("syscall", _CREATE_RULESET, None, 0, 1)
    except OSError:
        version = 0
    if version < 3:  # Earlier ones let any file be truncated.
        raise Unavailable("it has no Landlock of Linux 6.2 or later")
    if any(place.is_relative_to(SHARED_MEMORY) for place in places(command)):
        raise Unavailable(f"Landlock can't protect files in {SHARED_MEMORY}, which ranks need")
    rules = libc("syscall", _CREATE_RULESET, struct.pack("Q", _CHANGE), 8, 0)
    try:
        for folder in (scratch, SHARED_MEMORY):
            _allow(rules, folder, _CHANGE)
        for folder in map(Path, ("/dev", "/proc")):
            _allow(rules, folder, _WRITE_FILE)

        def enter() -> None:
            libc("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
            libc("syscall", _RESTRICT_SELF, rules, 0)

        with _mirrored(scratch, command) as view:
            yield view._replace(enter=enter)
    finally:
        os.close(rules)


def _allow(rules: int, folder: Path, rights: int) -> None:
    handle = os.open(folder, os.O_PATH)
    try:
        libc("syscall", _ADD_RULE, rules, 1, struct.pack("=Qi", rights, handle), 0)
    finally:
        os.close(handle)


@contextlib.contextmanager
def with_sandbox_exec(scratch: Path, command: Sequence[str]) -> Iterator[View]:
    prefix = ["sandbox-exec", "-D", f"SCRATCH={scratch.resolve()}", "-p", _PROFILE]
    with _mirrored(scratch, command) as view:
        yield view._replace(prefix=prefix)


@contextlib.contextmanager
def _mirrored(scratch: Path, command: Sequence[str]) -> Iterator[View]:
    root, home = scratch / "mirror", Path.home()
    cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
    caches = [cache.resolve(), (home / ".triton").resolve()]

    def moved(word: str) -> str:
        path = named_path(word)
        return word.removesuffix(path) + str(root) + path if path and os.path.isabs(path) else word

    try:
        mirror(root, dict.fromkeys(caches, 0) | dict.fromkeys(places(command), _ROOM))
        here = inside(root, ".")
        environ = {"PWD": here, "HOME": inside(root, home), "XDG_CACHE_HOME": inside(root, cache)}
        yield View([command[0], *map(moved, command[1:])], here, environ, root=str(root))
    finally:
        remove(root)
