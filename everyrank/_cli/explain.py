"""``everyrank explain DIR``: which ranks a hung job was waiting for."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from everyrank._watch.dumps.files import DumpError, read_folder
from everyrank._watch.dumps.waits import follow
from everyrank._watch.dumps.wording import explain

_FORMAT_VERSION = 1


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "everyrank explain",
        description="Name the ranks at fault in a hang, from PyTorch's Flight Recorder dumps.",
        allow_abbrev=False,
    )
    parser.add_argument("folder", metavar="DIR", help="a folder with a dump for each rank")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    args = parser.parse_args(argv)
    try:
        dumps, unreadable = read_folder(Path(os.path.expanduser(args.folder)))
    except DumpError as error:
        print(f"everyrank explain: {error}", file=sys.stderr)
        return 1
    found = follow(dumps, unreadable)
    text = explain(found, dumps, unreadable)
    result = {
        "format_version": _FORMAT_VERSION,
        "culprits": list(found.culprits),
        "waiting": [rank for rank in found.heads if rank not in found.culprits],
        "without_dump": [rank for rank in found.ranks if rank not in dumps],
        "explanation": text,
    }
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A dump may hold any character.
    print(json.dumps(result, indent=2) if args.json else text)
    return 0
