"""Decide which data to use, and load it. The public names are those of ``everyrank.cifar``."""

import dataclasses
import os
import sys
from pathlib import Path

from . import download
from .cache import cache_dir, cached, complete_entries
from .dataset import DataError, Dataset, digest
from .files import locate
from .formats import decode
from .generated import generate

_VARIABLE = "EVERYRANK_CIFAR10"
_GENERATED = "generated"
_CACHED = "cached"  # The same as no value, except that it tells a script to ask us.


class _SeveralError(DataError):
    """The cache holds different data sets, and nothing says which one is meant."""


def load_cifar10(path: str | os.PathLike[str], *, progress: bool = False) -> Dataset:
    """Load CIFAR-10 from an archive or a folder, or raise :class:`DataError`.

    The decoded images are cached, so a second call is quick. Their order is a fixed shuffle
    that depends only on their pixels, and so is the same for every form of the data.
    """
    try:
        source = locate(Path(os.path.expanduser(path)))
        return cached(source, lambda: decode(source, progress))
    except OSError as error:
        raise DataError(f"cannot read {error.filename or path}: {error.strerror}") from None


def named_path() -> Path | None:
    """Where ``EVERYRANK_CIFAR10`` points, if it holds a path."""
    named = os.environ.get(_VARIABLE)
    return Path(os.path.expanduser(named)) if named and named not in (_GENERATED, _CACHED) else None


def find_cifar10(progress: bool = False) -> Dataset | None:
    """Real CIFAR-10, from where ``EVERYRANK_CIFAR10`` points or else from the cache."""
    if named := named_path():
        try:
            return load_cifar10(named, progress=progress)
        except DataError as error:
            raise DataError(f"{error} (the path comes from {_VARIABLE})") from None
    if copy := download.downloaded():
        return load_cifar10(copy, progress=progress)
    return _only_decoded(progress)


def _only_decoded(progress: bool) -> Dataset | None:
    """The one complete data set that earlier loads left in the cache, in however many copies."""
    names, digests, found = [], set(), None
    for entry, data in complete_entries():
        names.append(data.source or f"{entry} (a decoded copy)")
        digests.add(digest(data))
        found = entry, data
    if len(digests) > 1:
        raise _SeveralError(
            f"the cache holds different data sets, from {', '.join(names)}: name the archive or "
            f"folder that you mean, in {_VARIABLE} or with the trainer's --data"
        )
    if found is None:
        return None
    entry, data = found
    if data.source and os.path.exists(data.source):  # It may have changed since it was decoded.
        return load_cifar10(data.source, progress=progress)
    origin = f" of {data.source}, which is gone" if data.source else ""
    return dataclasses.replace(data, source=f"{entry} (a decoded copy{origin})")


def lesson_data(*, share: bool = False) -> Dataset:
    """CIFAR-10, from where ``EVERYRANK_CIFAR10`` points, from the cache, or else downloaded.

    If it can't be downloaded, or the cache has several different data sets, a line says so and the
    images are generated shapes. ``EVERYRANK_CIFAR10=generated`` always gives those.

    With ``share``, an unset ``EVERYRANK_CIFAR10`` is set, so that the CIFAR-10 scripts which this
    process starts take the same images and download none.
    """
    data = generate() if os.environ.get(_VARIABLE) == _GENERATED else _real_if_possible()
    if share and not os.environ.get(_VARIABLE):
        os.environ[_VARIABLE] = _GENERATED if data.generated else _CACHED
    return data


def _real_if_possible() -> Dataset:
    try:
        if data := find_cifar10():
            return data
    except _SeveralError as error:
        print(f"Using generated shapes, because {error}.", file=sys.stderr)
        return generate()
    print(f"Downloading CIFAR-10, once, into {cache_dir()}", file=sys.stderr)
    try:
        copy = download.download(may_be_offline=True)
    except DataError as error:
        reason = str(error).splitlines()[0].rstrip(":")
        print(
            f"Using generated shapes, not CIFAR-10: {reason}. For the real images, start again "
            f"when you are online, or set {_VARIABLE} to a copy.",
            file=sys.stderr,
        )
        return generate()
    return load_cifar10(copy, progress=True)
