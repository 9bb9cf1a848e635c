"""Load what ``torch.save`` wrote, and refuse it if it has changed since."""

import io
import os
import zipfile
from typing import Any

import torch

_MAX_BYTES = 1 << 30


class DamagedError(Exception):
    pass


def load_verified(path: str | os.PathLike[str], trusted: bool = False) -> Any:
    """``torch.load`` checks no checksum, and reads a zip's directory in its own way: one bit there
    makes it leave a tensor uninitialized. So it gets a new archive, of the contents that passed.

    A ``trusted`` file may be of any size, and hold any object.
    """
    with open(path, "rb") as file:
        try:
            if not os.path.isfile(path):
                raise DamagedError
            verified = io.BytesIO()
            with zipfile.ZipFile(file) as archive, zipfile.ZipFile(verified, "w") as copy:
                size = sum(entry.file_size for entry in archive.infolist())
                if size > _MAX_BYTES and not trusted:
                    raise DamagedError
                for entry in archive.infolist():
                    copy.writestr(entry.filename, archive.read(entry))
            verified.seek(0)
            return torch.load(verified, map_location="cpu", weights_only=not trusted)
        except Exception as error:  # Damage to a zip or a pickle can raise anything.
            raise DamagedError from error
