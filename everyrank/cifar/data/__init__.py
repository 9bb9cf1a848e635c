"""Decide which data to use, and load it. The public names are those of ``everyrank.cifar``."""

import os
from pathlib import Path

from .cache import cached, newest_complete
from .dataset import DataError, Dataset
from .download import downloaded
from .files import locate
from .formats import decode
from .generated import generate

_VARIABLE = "EVERYRANK_CIFAR10"
_GENERATED = "generated"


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
    return Path(os.path.expanduser(named)) if named and named != _GENERATED else None


def find_cifar10(progress: bool = False) -> Dataset | None:
    """Real CIFAR-10, from where ``EVERYRANK_CIFAR10`` points or else from the cache."""
    if named := named_path():
        try:
            return load_cifar10(named, progress=progress)
        except DataError as error:
            raise DataError(f"{error} (the path comes from {_VARIABLE})") from None
    if copy := downloaded():
        return load_cifar10(copy, progress=progress)
    return newest_complete()


def lesson_data() -> Dataset:
    """Real CIFAR-10 if ``EVERYRANK_CIFAR10`` names it or the cache has it, else generated shapes.

    ``EVERYRANK_CIFAR10=generated`` always gives the shapes. Nothing is downloaded.
    """
    if os.environ.get(_VARIABLE) == _GENERATED:
        return generate()
    return find_cifar10() or generate()
