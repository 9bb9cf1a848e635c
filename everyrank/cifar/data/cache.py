"""Keep decoded images, so that the second start is quick."""

import dataclasses
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from filelock import FileLock

from everyrank._base.atomic import atomic_write, remove_partials

from .dataset import Dataset, as_split, is_complete
from .files import folder_files

_VERSION = 2


def cache_dir() -> Path:
    if chosen := os.environ.get("EVERYRANK_CACHE"):
        return Path(os.path.expanduser(chosen), "cifar10")
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base, "everyrank", "cifar10")


def cached(source: Path, decode: Callable[[], Dataset]) -> Dataset:
    """The images of ``source``, decoded at most once however many processes ask."""
    data = _load_or_decode(source, decode)
    return dataclasses.replace(data, source=str(source.absolute()))


def _load_or_decode(source: Path, decode: Callable[[], Dataset]) -> Dataset:
    key = hashlib.sha256(os.fsencode(source.resolve())).hexdigest()[:16]
    entry = cache_dir() / f"decoded-v{_VERSION}-{key}.npz"
    fingerprint = _fingerprint(source)
    if data := _load(entry, fingerprint):
        return data
    with ExitStack() as stack:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(entry.with_suffix(".lock")))
        except OSError as error:
            _say_unwritable(error)
            return decode()
        if data := _load(entry, fingerprint):
            return data
        data = decode()
        try:
            _save(entry, fingerprint, source, data)
        except OSError as error:
            _say_unwritable(error)
        return data


def complete_entries() -> Iterator[tuple[Path, Dataset]]:
    """Each file of the cache that has as many images as CIFAR-10, and what it holds."""
    for entry in sorted(cache_dir().glob(f"decoded-v{_VERSION}-*.npz")):
        if (data := _load(entry, None)) and is_complete(data):
            yield entry, data


def _say_unwritable(error: OSError) -> None:
    print(
        f"cannot write the cache {cache_dir()} ({error.strerror}), so the next start will decode "
        "again: set EVERYRANK_CACHE to another folder",
        file=sys.stderr,
    )


def _fingerprint(source: Path) -> str:
    """Changes when any file that could be read is added, removed or rewritten."""
    paths = folder_files(source) if source.is_dir() else [source]
    digest = hashlib.sha256()
    for path in sorted(map(os.fspath, paths)):
        stat = os.stat(path)
        facts = (os.path.relpath(path, source), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        digest.update(ascii(facts).encode())
    return digest.hexdigest()


def _save(entry: Path, fingerprint: str, source: Path, data: Dataset) -> None:
    remove_partials(entry)
    with atomic_write(entry) as file:
        np.savez(
            file,
            version=_VERSION,
            fingerprint=fingerprint,
            name=data.name,
            source=str(source.resolve()),
            train_pixels=data.train.images.permute(0, 2, 3, 1).numpy(),
            train_labels=data.train.labels.numpy(),
            test_pixels=data.test.images.permute(0, 2, 3, 1).numpy(),
            test_labels=data.test.labels.numpy(),
        )


def _load(entry: Path, fingerprint: str | None) -> Dataset | None:
    """None if the entry is absent, stale or damaged."""
    try:
        with entry.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            if stored["version"] != _VERSION or fingerprint not in (None, stored["fingerprint"]):
                return None
            # NumPy stops where a damaged header tells it to, before the checksum is compared.
            if stored.zip.testzip():
                return None
            train = as_split(stored["train_pixels"], stored["train_labels"])
            test = as_split(stored["test_pixels"], stored["test_labels"])
            source = str(stored["source"]) if "source" in stored else None
            return Dataset(train, test, str(stored["name"]), source=source)
    except Exception:  # damage to a zip or NumPy header can raise anything
        return None
