"""``everyrank doctor``: check this machine or a job's machines, and explain what is wrong."""

import argparse
from collections.abc import Sequence

from everyrank._doctor import examine


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    return examine(args.timeout, args.join)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= 86400:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs seconds, above 0 and up to 86400, not {text!r}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="everyrank doctor",
        description="Show the devices, backends and versions, run an all-reduce, and explain what "
        "is wrong. The exit code is 1 if there is a problem.",
        epilog="To check a cluster, start it as you would a job: torchrun ... -m everyrank doctor",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=60.0,
        metavar="SECONDS",
        help="the limit on each wait for other ranks (default: 60)",
    )
    parser.add_argument(
        "--join",
        action="store_true",
        help="join the job that RANK and WORLD_SIZE describe, although torchrun didn't set them",
    )
    return parser
