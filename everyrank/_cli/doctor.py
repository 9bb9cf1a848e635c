"""``everyrank doctor``: check this machine or a job's machines, and explain what is wrong."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from everyrank._base.lessons import LessonError
from everyrank._tools.doctor import examine
from everyrank._tools.doctor.course import examine_course
from everyrank._tools.doctor.course.results import why_unsavable


def main(argv: Sequence[str]) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.course is None:
        for flag, value in (("--report", args.report), ("--jobs", args.jobs)):
            if value is not None:
                parser.error(f"{flag} is for a run of the lessons: add --course")
        return examine(args.timeout, args.join)
    parser.set_defaults(timeout=900.0)
    args = parser.parse_args(argv)
    if args.join:
        parser.error("--course runs on this machine alone: leave out --join")
    if args.report and (reason := why_unsavable(args.report)):
        parser.error(f"can't write --report {args.report} ({reason}): name another file")
    try:
        return examine_course(args.course, args.timeout, args.jobs, args.report)
    except LessonError as error:
        parser.error(str(error))


def _jobs(text: str) -> int:
    if text.isdecimal() and int(text) > 0:
        return int(text)
    raise argparse.ArgumentTypeError(f"needs a whole number above 0, not {text!r}")


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) <= 86400:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"needs seconds, above 0 and up to 86400, not {text!r}")


def build_parser() -> argparse.ArgumentParser:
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
        help="the limit on each wait for other ranks (default: 60), or with --course on each "
        "lesson (default: 900)",
    )
    parser.add_argument(
        "--join",
        action="store_true",
        help="join the job that RANK and WORLD_SIZE describe, although torchrun didn't set them",
    )
    course = parser.add_argument_group("checking the course")
    course.add_argument(
        "--course",
        nargs="*",
        metavar="NAME",
        help="run every lesson and a short training on this machine's devices, or only those "
        "named: lessons from `everyrank list`, or `training`",
    )
    course.add_argument("--report", type=Path, metavar="FILE", help="save the results, as JSON")
    course.add_argument(
        "--jobs",
        type=_jobs,
        metavar="N",
        help="how many run at once (default: what the cores and the memory allow)",
    )
    return parser
