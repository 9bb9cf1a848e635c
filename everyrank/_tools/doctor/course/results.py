"""How each task went, as text and as a file."""

import json
import os
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from everyrank._base.atomic import atomic_write
from everyrank._tools.doctor.machine import why_unwritable
from everyrank._tools.doctor.report import count

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Launches:
    """A task's launches that had the same devices, one for each rank, and the same backend."""

    backend: str
    devices: list[str]
    shared: bool
    count: int

    @property
    def where(self) -> str:
        return f"{self.devices[0].partition(':')[0]}/{self.backend}{' shared' * self.shared}"


@dataclass(frozen=True)
class Result:
    name: str
    status: str
    """One of passed, failed, skipped and unfinished."""
    reason: str | None = None
    seconds: float | None = None
    launches: list[Launches] = field(default_factory=list)
    output: str | None = None


def read_launches(notes: Path) -> list[Launches]:
    """Tally the lines that ``observe`` wrote. A kill may have cut the last one short."""
    found = []
    for text, times in Counter(notes.read_text("utf-8").split("\n")[:-1]).items():
        backend, devices = json.loads(text)
        shared = devices[0] != "cpu" and len(set(devices)) < len(devices)
        found.append(Launches(backend, devices, shared, times))
    return found


def line(result: Result, width: int) -> str:
    sizes: dict[str, set[int]] = {}
    for launches in result.launches:
        sizes.setdefault(launches.where, set()).add(len(launches.devices))
    notes = [f"{where} x{','.join(map(str, sorted(sizes[where])))}" for where in sorted(sizes)]
    notes += [f"({result.reason})"] if result.reason else []
    status = "FAILED" if result.status == "failed" else result.status
    seconds = "" if result.seconds is None else f"{result.seconds:.0f} s"
    return f"{status:<7}  {result.name:<{width}}  {seconds:>5}  {'  '.join(notes) or 'no launch'}"


def summary(results: list[Result], seconds: float) -> str:
    parts = [
        f"{result.name} failed ({result.reason}). Its output ends:\n"
        + textwrap.indent(result.output or "(it printed nothing)", "    ")
        for result in results
        if result.status == "failed"
    ]
    statuses = Counter(result.status for result in results)
    tally = ", ".join(f"{statuses[status]} {status}" for status in ("passed", "failed", "skipped"))
    if statuses["unfinished"]:
        tally = f"Interrupted: {tally}, {statuses['unfinished']} unfinished"
    lines = [f"{tally} in {round(seconds) // 60} min {round(seconds) % 60} s."]
    passed = [result for result in results if result.status == "passed"]
    used = Counter(" and ".join(sorted({x.where for x in result.launches})) for result in passed)
    for where, number in used.most_common():
        lines.append(
            f"{count(number, 'check')} passed {f'on {where}' if where else 'with no launch'}."
        )
    return "\n" + "\n\n".join([*parts, "\n".join(lines)])


def why_unsavable(file: Path) -> str | None:
    target = os.path.realpath(file)
    try:
        os.stat(file)
    except FileNotFoundError:
        return why_unwritable(os.path.dirname(target))
    except OSError as error:
        return error.strerror
    if not os.path.isfile(target):
        return "it is not a regular file"
    if not os.access(target, os.W_OK):
        return "it is read-only"
    return why_unwritable(os.path.dirname(target))


def save(file: Path, content: dict[str, Any]) -> str | None:
    """Replace the file in one step, or return why that failed."""
    text = json.dumps({"format_version": _FORMAT_VERSION, **content}, indent=2)
    try:
        with atomic_write(Path(os.path.realpath(file))) as out:
            out.write(f"{text}\n".encode())
    except OSError as error:
        return error.strerror or str(error)
    return None
