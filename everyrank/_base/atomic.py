"""Write a file so that it is either whole or absent."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces ``path`` if, and only if, the block succeeds."""
    partial = path.with_name(f".{_tag(path)}-{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(path: Path) -> None:
    """Delete what killed writers of ``path`` left behind. No other writer may be at work."""
    for partial in path.parent.glob(f".{_tag(path)}-*.partial"):
        partial.unlink(missing_ok=True)


def _tag(path: Path) -> str:
    # Not the name itself, which may already be as long as a name can be.
    return hashlib.sha256(os.fsencode(path.name)).hexdigest()[:8]
