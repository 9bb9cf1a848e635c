"""``everyrank explain DIR``: which ranks a hung job was waiting for."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from everyrank._base.errors import DumpError
from everyrank._base.phrases import printable
from everyrank._guard import saved
from everyrank._tools.explain.files import read_folder
from everyrank._tools.explain.waits import follow
from everyrank._tools.explain.wording import explain

_FORMAT_VERSION = 1


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "everyrank explain",
        description="Explain a job afterwards, and name the ranks at fault in a hang.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", metavar="DIR", help="the --out of watch, or a folder of dumps")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(argv: Sequence[str]) -> int:
    args = build_parser().parse_args(argv)
    folder = Path(os.path.expanduser(args.folder))
    try:
        result = {"format_version": _FORMAT_VERSION} | (_of_records(folder) or _of_dumps(folder))
    except DumpError as error:
        print(f"everyrank explain: {error}", file=sys.stderr)
        return 1
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file may hold any character.
    print(json.dumps(result, indent=2) if args.json else result["explanation"])
    return 0


def _of_records(folder: Path) -> dict[str, Any] | None:
    if (found := saved.explain(folder)) is None:
        return None
    finding, states, size = found
    return {
        "culprits": sorted(finding.culprits),
        "waiting": [r for r, state in states.items() if state.waits and r not in finding.culprits],
        "without_dump": [rank for rank in range(size) if rank not in states],
        "explanation": printable(finding.text),
    }


def _of_dumps(folder: Path) -> dict[str, Any]:
    dumps, unreadable = read_folder(folder)
    found = follow(dumps, unreadable)
    return {
        "culprits": list(found.culprits),
        "waiting": [rank for rank in found.heads if rank not in found.culprits],
        "without_dump": [rank for rank in found.ranks if rank not in dumps],
        "explanation": printable(explain(found, dumps, unreadable)),
    }
