"""Keep a script from changing the user's files, and take away afterwards what it added.

Every run then starts from the same files: none resumes from another's checkpoint.
"""

import builtins
import contextlib
import hashlib
import io
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from everyrank._imports import after_import, wrap

_CACHES = ("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME")
_SPARED = ("/dev", "/proc", "/sys", "~/.cache", "~/.triton", "~/Library/Caches", sys.prefix)


class Guard:
    """Writes to a file that was there go to a stand-in. Any other change to one stops the run."""

    def __init__(self, folder: Path, stop: Callable[[str], None]) -> None:
        self.made, self.stand_ins, self.stop = folder / "made", folder / "stand-ins", stop
        caches = filter(None, [*_SPARED, *map(os.environ.get, _CACHES)])
        spared = [Path(os.path.expanduser(cache)).resolve() for cache in caches]
        spared = [path for path in spared if not Path.cwd().is_relative_to(path)]
        self.spared = tuple(f"{path}{os.sep}" for path in [*spared, folder.parent.resolve()])

    def install(self) -> None:
        builtins.open = io.open = _Open(self, io.open)
        os.replace, os.rename = self._moving(os.replace), self._moving(os.rename)
        sys.addaudithook(self._audit)
        # These two write from native code, where no audit hook sees it.
        after_import("torch", lambda torch: wrap(torch, "save", self._save))
        for name in ("safetensors.torch", "safetensors.numpy"):
            after_import(name, lambda library: wrap(library, "serialize_file", self._save))

    def _save(self, save: Callable[..., Any], obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
        return save(obj, self.divert(f), *args, **kwargs)

    def divert(self, file: Any, keep: bool = False) -> Any:
        """Return where to write in place of ``file``."""
        if (path := self._watched(file)) is None:
            return file
        if not (os.path.isfile(path) and self._is_theirs(path)):
            self._note(path)
            return file
        stand_in = self.stand_ins / _key(path)
        if keep and not stand_in.exists():
            shutil.copyfile(path, stand_in)
        return str(stand_in)

    def latest(self, file: Any) -> Any:
        """Return where to read what the script has written to ``file``."""
        if not os.listdir(self.stand_ins) or (path := self._watched(file)) is None:
            return file
        return str(stand_in) if (stand_in := self.stand_ins / _key(path)).exists() else file

    def _watched(self, file: Any, follow: bool = True) -> str | None:
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        folder, name = os.path.split(os.path.abspath(os.fsdecode(file)))
        path = os.path.join(os.path.realpath(folder), name)
        path = os.path.realpath(path) if follow else path
        harmless = f"{os.sep}__pycache__" in path or path.endswith(".lock")
        return None if harmless or (path + os.sep).startswith(self.spared) else path

    def _is_theirs(self, path: str) -> bool:
        return os.path.lexists(path) and not (self.made / _key(path)).exists()

    def _note(self, path: str) -> None:
        if not os.path.lexists(path):
            (self.made / _key(path)).write_bytes(os.fsencode(path))

    def _moving(self, move: Callable[..., None]) -> Callable[..., None]:
        def guarded(src: Any, dst: Any, **options: Any) -> None:
            source, target = self._watched(src, follow=False), self._watched(dst, follow=False)
            if target and os.path.isfile(target) and self._is_theirs(target) and not options:
                if source and self._is_theirs(source):
                    self.stop(f"move {source}")
                shutil.copyfile(src, self.divert(dst))
                os.remove(src)
            else:
                move(src, dst, **options)

        return guarded

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & (os.O_WRONLY | os.O_RDWR) and (path := self._watched(args[0])):
                if os.path.isfile(path) and self._is_theirs(path):
                    self.stop(f"write to {path}")
                self._note(path)
        elif event in ("os.mkdir", "os.symlink", "os.link"):
            if path := self._watched(args[event != "os.mkdir"], follow=False):
                self._note(path)
        elif event in ("os.remove", "os.rmdir", "shutil.rmtree", "os.truncate", "os.rename"):
            # Names within an open folder come from rmtree, which has been judged as a whole.
            if event in ("os.remove", "os.rmdir") and args[1] not in (None, -1):
                return
            path = self._watched(args[0], follow=event == "os.truncate")
            if path and self._is_theirs(path):
                verb = {"os.rename": "move", "os.truncate": "cut"}.get(event, "delete")
                self.stop(f"{verb} {path}")
            if event == "os.rename" and (target := self._watched(args[1], follow=False)):
                if self._is_theirs(target):
                    self.stop(f"replace {target}")
                source = Path(os.fsdecode(args[0]))
                for inside in [source, *source.rglob("*")]:
                    if (was := self._watched(inside, False)) is None or not self._is_theirs(was):
                        self._note(str(Path(target, inside.relative_to(source))))


class _Open:
    """Like the built-in, and unlike a function, it doesn't become a method in a class."""

    def __init__(self, guard: Guard, real: Callable[..., Any]) -> None:
        self.guard, self.__wrapped__, self.__name__ = guard, real, "open"

    def __call__(self, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if "x" in mode or options.get("opener"):
            actual = file
        elif set(mode) & set("wa+"):
            actual = self.guard.divert(file, keep="w" not in mode)
        else:
            actual = self.guard.latest(file)
        opened = self.__wrapped__(actual, mode, *args, **options)
        if actual is not file:  # A script may go on to rename the file by this.
            raw = getattr(opened, "buffer", opened)
            getattr(raw, "raw", raw).name = os.fspath(file)
        return opened

    def __reduce__(self) -> str:
        return "open"

    __module__ = "builtins"


def prepare(folder: Path) -> None:
    for name in ("made", "stand-ins"):
        (folder / name).mkdir(parents=True)


def clean_up(folder: Path) -> None:
    """Remove the files that the run made, and its folders if nothing else is in them."""
    made = [Path(os.fsdecode(note.read_bytes())) for note in (folder / "made").iterdir()]
    for path in sorted(made, reverse=True):
        with contextlib.suppress(OSError):
            path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()


def _key(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()
