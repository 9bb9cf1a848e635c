"""Whatever is not plain text travels as a marked line among a rank's prints, and so in order."""

import json
import os
import sys
import uuid
from pathlib import Path
from typing import Any

START = "\x1e"
# A longer one goes in a file of its own, so that a line is always written, and read, in one piece.
_LONGEST = 4000


def marker(folder: Path) -> str:
    """No text of the reader's is taken for a message, since it lacks the folder's random name."""
    return f"{START}{folder.name}:"


class Sender:
    def __init__(self, folder: Path, rank: int) -> None:
        self.folder = folder
        self.descriptor = os.open(folder / f"{rank}.out", os.O_WRONLY | os.O_APPEND)

    def __call__(self, kind: str, **fields: Any) -> None:
        text = json.dumps([kind, fields], default=str)
        if len(text) > _LONGEST:
            (self.folder / (name := uuid.uuid4().hex)).write_text(text)
            text = json.dumps(name)
        if sys.stdout is not None and not sys.stdout.closed:
            sys.stdout.flush()
        os.write(self.descriptor, f"{marker(self.folder)}{text}\n".encode())


def decode(folder: Path, line: str) -> tuple[str, dict[str, Any]]:
    message = json.loads(line)
    if isinstance(message, str):
        file = folder / message
        message = json.loads(file.read_text())
        file.unlink()
    kind, fields = message
    return kind, fields
