"""Read a folder of dumps, as pickles or as JSON. No code runs from them."""

import io
import json
import pickle
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from everyrank._base.errors import DumpError
from everyrank._guard.saved import MAX_BYTES

MAX_RANKS = 1 << 20
_NAME = re.compile(r"(.*?)(\d+)(\.(?:json|pkl|pickle))?", re.IGNORECASE)


@dataclass
class Frame:
    filename: str
    line: int


@dataclass
class Entry:
    process_group: tuple[str, str]
    """Its name and its description."""
    profiling_name: str
    collective_seq_id: int
    p2p_seq_id: int | None = None
    record_id: int = 0
    is_p2p: bool = False
    state: str = "scheduled"
    retired: bool = False
    input_sizes: list[list[int]] = field(default_factory=list)
    input_dtypes: list[str] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)


@dataclass
class Group:
    ranks: str | list[int]

    def members(self) -> list[int]:
        ranks = json.loads(self.ranks) if isinstance(self.ranks, str) else self.ranks
        return msgspec.convert(ranks, list[int])


@dataclass
class Status:
    last_completed_collective: int


@dataclass
class Dump:
    version: str
    pg_config: dict[str, Group] = field(default_factory=dict)
    pg_status: dict[str, Status] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)


def read_folder(folder: Path) -> tuple[dict[int, Dump], set[int]]:
    """Return the dumps by rank, and the ranks whose files can't be read."""
    try:
        names = [_NAME.fullmatch(path.name) for path in sorted(folder.iterdir()) if path.is_file()]
    except OSError as error:
        raise DumpError(f"cannot read {folder}: {error.strerror}. Name a folder.") from None
    numbered = [n for n in names if n and not n[0].startswith(".") and int(n[2]) < MAX_RANKS]
    read = {name: _read(folder / name[0]) for name in numbered}
    prefixes = sorted({name[1] for name, dump in read.items() if dump})
    if not prefixes:
        raise DumpError(
            f"{folder} holds no records of `everyrank watch`, and no Flight Recorder dump that can "
            f"be read: a pickle or JSON file of under {MAX_BYTES >> 20} MB for each rank, with a "
            "name that ends in its rank."
        )
    dumps: dict[int, Dump] = {}
    files: dict[int, re.Match[str]] = {}
    for name, dump in read.items():
        if dump and (other := files.setdefault(int(name[2]), name))[1] != name[1]:
            raise DumpError(
                f"{other[0]} and {name[0]} are both dumps of rank {int(name[2])}. Put each job's "
                "dumps in a folder of their own."
            )
        if dump:
            dumps.setdefault(int(name[2]), dump)
    damaged = {int(name[2]) for name in read if name[1] in prefixes} - dumps.keys()
    return dumps, damaged


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"a dump has no use for {module}.{name}")


def _read(path: Path) -> Dump | None:
    try:
        if path.stat().st_size > MAX_BYTES:
            return None
        raw = path.read_bytes()
        data: Any = _PlainData(io.BytesIO(raw)).load() if raw[:1] == b"\x80" else json.loads(raw)
        dump = msgspec.convert(data, Dump, strict=False)  # The JSON form has numbers as text.
        ranks = [rank for group in dump.pg_config.values() for rank in group.members()]
        return dump if all(0 <= rank < MAX_RANKS for rank in ranks) else None
    except Exception:  # A pickle that is cut or damaged can raise anything.
        return None
