"""``everyrank watch SCRIPT``: an unmodified script, under the explainer."""

import argparse
import errno
import functools
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from everyrank._cli._scripts import add_script, become, command_of, rank_count
from everyrank._guard.saved import foreign_file
from everyrank._guard.settings import Settings
from everyrank._tools.watch import watching


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "everyrank watch",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS]",
        description="Run a script as it is, and explain why it hangs or is slow.",
        epilog="Under a launcher: torchrun --nproc-per-node 8 -m everyrank watch train.py",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--nproc",
        type=rank_count,
        metavar="N",
        help="start N ranks on this machine, with torchrun's variables, on loopback only",
    )
    parser.add_argument("--out", metavar="DIR", help="keep the records and a Perfetto trace")
    parser.add_argument(
        "--keep-running",
        action="store_true",
        help="leave a deadlocked job as it is, and print each rank's process id for a debugger",
    )
    parser.add_argument(
        "--stall",
        type=float,
        default=Settings.stall,
        metavar="SECONDS",
        help="report a wait that lasts this long (default: %(default)g)",
    )
    add_script(parser)
    return parser


def main(argv: Sequence[str]) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    command = command_of(parser, args)
    if not 0 < args.stall < math.inf:
        parser.error(f"--stall must be a positive number of seconds, not {args.stall:g}")
    out = None if args.out is None else _prepared(parser, args.out)
    environ = watching(os.environ, Settings(out, args.keep_running, args.stall))
    if args.nproc is None:
        return become(command, environ)
    from everyrank._launch.scripts import run_ranks

    # As under torchrun, a signal reaches each rank once, through us, however it was sent.
    start = functools.partial(subprocess.Popen, start_new_session=True)
    return run_ranks(command, environ, args.nproc, start=start)


def _prepared(parser: argparse.ArgumentParser, out: str) -> str:
    """Find out now, and not when the job is over, whether its records can be kept."""
    try:
        folder = Path(os.path.abspath(os.path.expanduser(out)))
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            parser.error(f"can't write in {out}: {error.strerror}. Name another folder with --out")
        print(f"everyrank: {out} is full, so the records may be lost.", file=sys.stderr)
    if path := foreign_file(folder):
        parser.error(f"{path} is not from an earlier watch. Name another folder with --out")
    return str(folder)
