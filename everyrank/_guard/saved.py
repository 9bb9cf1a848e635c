"""The folder that ``everyrank watch --out`` fills, and ``everyrank explain`` reads.

It has ``records.json`` and ``trace.json``. A job's second default group gets ``records-2.json`` and
``trace-2.json``, and so on.
"""

import json
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from everyrank._base.atomic import atomic_write
from everyrank._base.errors import DumpError
from everyrank._guard.packing import MOST_RANKS, Packed, unpack
from everyrank._hangs import Finding
from everyrank._hangs.occasions import Occasion, describe
from everyrank._trace.records import State
from everyrank._trace.time_use import TimeUse

if TYPE_CHECKING:
    from everyrank._trace.events import Event

FORMAT_VERSION = 1
MAX_BYTES = 256 << 20
_NAME = re.compile(r"records(-\d+)?\.json", re.IGNORECASE)


@dataclass
class Records:
    occasion: Occasion
    world_size: int
    states: dict[int, Packed]
    paces: dict[int, TimeUse]
    hosts: dict[int, str]
    strict: bool = False
    written: float = field(default_factory=time.time)
    format_version: int = FORMAT_VERSION


def write(out: str, number: int, records: Records, events: "list[Event]") -> None:
    from everyrank._trace.events import write_trace  # It needs PyTorch, and reading doesn't.

    folder, suffix = Path(out), f"-{number}.json" if number > 1 else ".json"
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_write(folder / f"records{suffix}") as file:
        file.write(json.dumps(msgspec.to_builtins(records, str_keys=True)).encode())
    with atomic_write(folder / f"trace{suffix}") as file:
        write_trace(events, file.name)


def foreign_file(folder: Path) -> Path | None:
    """Return a file that a job could overwrite, and that no earlier one wrote."""
    for path in sorted(folder.glob("*.json")):
        if found := re.fullmatch(r"(records|trace)((?:-\d+)?\.json)", path.name):
            try:
                with (folder / f"records{found[2]}").open("rb") as file:
                    if file.read(12) != b'{"occasion":':
                        return path
            except OSError:
                return path
    return None


def explain(folder: Path) -> tuple[Finding, dict[int, State], int] | None:
    """Judge the folder's latest records, if it has any. Return their states and size too."""
    try:
        paths = [path for path in sorted(folder.iterdir()) if _NAME.fullmatch(path.name)]
    except OSError:
        return None
    if not paths:
        return None
    path, records = max(((p, _read(p)) for p in paths), key=lambda pair: pair[1].written)
    try:
        states = {rank: unpack(packed) for rank, packed in sorted(records.states.items())}
        size, time_uses, hosts = records.world_size, records.paces, records.hosts
        return (
            describe(records.occasion, states, size, time_uses, hosts, records.strict),
            states,
            size,
        )
    except (LookupError, ValueError, ArithmeticError, msgspec.ValidationError) as error:
        raise DumpError(_damaged(path, error)) from None


def _read(path: Path) -> Records:
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is not a file of under {MAX_BYTES >> 20} MB")
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise DumpError(f"{path} was written by a newer everyrank. Upgrade this one.")
        records = msgspec.convert(content, Records, str_keys=True)
        if not 0 < records.world_size <= MOST_RANKS:
            raise ValueError(f"it claims {records.world_size} ranks")
        return records
    except DumpError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RecursionError, msgspec.MsgspecError) as e:
        raise DumpError(_damaged(path, e)) from None


def _damaged(path: Path, error: Exception) -> str:
    return (
        f"{path} is cut short, damaged or not from `everyrank watch` ({error}). Copy it again, or "
        "run the job again with --out."
    )
