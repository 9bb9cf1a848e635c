"""Say that the temporary folder's disk is full, and still get a rank's last words through."""

import contextlib
import errno
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from everyrank._base.channel import FolderChannel

_SPARES, _SPARE_BYTES = 8, 64 << 10
_LEAST_FREE = 256 << 10
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


def lay_spares(root: Path) -> None:
    """Take room now for the few records without which a job's end would go unnoticed."""
    for number in range(_SPARES):
        if not (spare := root / f"spare-{number}").exists():
            spare.write_bytes(bytes(_SPARE_BYTES))


def post_anyway(root: Path, channel: FolderChannel, key: str, record: object) -> None:
    try:
        channel.post(key, record)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        for spare in root.glob("spare-*"):
            with contextlib.suppress(FileNotFoundError):  # Another process has taken it.
                return channel.post_over(spare, key, record)
        raise


def is_full() -> bool:
    return shutil.disk_usage(tempfile.gettempdir()).free < _LEAST_FREE


def advice() -> str:
    return (
        f"The disk that holds {tempfile.gettempdir()} is full, and the ranks report through it. "
        "Free some room, or point TMPDIR at another disk."
    )


@contextlib.contextmanager
def named_if_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _NO_ROOM:
            raise OSError(error.errno, advice()) from error
        raise
