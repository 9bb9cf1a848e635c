"""``everyrank compare --nproc N SCRIPT``: does it train on N ranks as it does on one?"""

import argparse
import os
import shlex
import sys
import textwrap
import traceback
from collections.abc import Sequence

from everyrank._base.phrases import printable
from everyrank._cli._scripts import add_script, command_of, python, rank_count
from everyrank._tools.compare.api import Question, compare
from everyrank._tools.compare.records import UNKNOWN, Verdict
from everyrank._tools.compare.runs import Script

_MOST_STEPS = 1000


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "everyrank compare",
        usage="%(prog)s --nproc N [OPTIONS] (SCRIPT | -m MODULE) [ARGS]",
        description="Run a script's first steps on one rank and on N, and say where they differ.",
        epilog="Exit status: 0 if they train the same, 1 if they don't, 2 if it can't tell. The "
        "system keeps what the script writes away from your files, but not what it sends over a "
        "network.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--nproc", type=rank_count, required=True, metavar="N", help="how many ranks, from 2 up")
    add(
        "--steps",
        type=int,
        default=10,
        metavar="N",
        help=f"how many optimizer steps to compare, up to {_MOST_STEPS} (default: %(default)s)",
    )
    add(
        "--reference",
        metavar="OTHER.py",
        help="the script to run on one rank. It gets the same arguments, unless you quote its "
        "own: `'old.py --batch-size 64'`",
    )
    add(
        "--accept-lr",
        action="store_true",
        help="give the reference the port's learning rates, and compare the rest",
    )
    add(
        "--allow-unconfined",
        action="store_true",
        help="if this system can't keep the script from your files, run it anyway, without asking",
    )
    add_script(parser)
    return parser


def main(argv: Sequence[str]) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    command = command_of(parser, args)
    if args.nproc < 2:
        parser.error("--nproc must be at least 2, to have something to compare with one rank")
    if not 0 < args.steps <= _MOST_STEPS:
        parser.error(f"--steps must be from 1 to {_MOST_STEPS}, not {args.steps}")
    script, *words = command[len(python()) + 1 :]
    port = Script(os.path.basename(script), command)
    reference = port if args.reference is None else _reference(parser, args.reference, words)
    question = Question(port, reference, args.nproc, args.steps, args.accept_lr)
    try:
        verdict = compare(question, lambda why: _agrees(why, args.allow_unconfined))
    except OSError as error:
        cause = "If the temporary folder is full, set TMPDIR to another."
        verdict = Verdict(UNKNOWN, "The runs could not be recorded", f"{error}.", cause)
    except Exception:  # Python's own status for this would say "different".
        traceback.print_exc()
        verdict = Verdict(UNKNOWN, "The comparison itself failed, as shown above")
    print(as_text(verdict).encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
    return verdict.status


def _agrees(why: str, in_advance: bool) -> bool:
    warning = (
        f"everyrank: This system can't keep the script away from your files: {why}. So it will "
        "really run, up to five times. What it writes, overwrites or deletes stays that way."
    )
    print(textwrap.fill(warning, 88), file=sys.stderr, flush=True)
    if in_advance or not (sys.stdin and sys.stdin.isatty()):
        return in_advance
    print("Run it? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _reference(parser: argparse.ArgumentParser, text: str, shared: list[str]) -> Script:
    try:
        script, *own = [text] if os.path.exists(text) else shlex.split(text)
    except ValueError:
        parser.error(f"--reference must be a script, or one with its arguments, not {text!r}")
    if not os.path.exists(script := os.path.expanduser(script)):
        parser.error(f"there is no script {script}. Name your single-process one with --reference")
    return Script(os.path.basename(script), [*python(), "--", script, *(own or shared)])


def as_text(verdict: Verdict) -> str:
    word = ("Same", "Different", "Can't tell")[verdict.status]
    lines = [
        f"{word}. {verdict.headline}.",
        verdict.evidence,
        verdict.cause and f"Cause: {verdict.cause}",
        verdict.lesson and f"Lesson: everyrank run {verdict.lesson}",
        *(f"Note: {note}" for note in verdict.notes),
        verdict.rounding and f"Rounding: {verdict.rounding}",
    ]
    wrapper = textwrap.TextWrapper(
        88, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(wrapper.fill(printable(line)) for line in lines if line)
