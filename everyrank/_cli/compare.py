"""``everyrank compare --nproc N SCRIPT``: does it train on N ranks as it does on one?"""

import argparse
import os
import shlex
import sys
import textwrap
import traceback
from collections.abc import Sequence

from everyrank._cli._scripts import add_script, command_of, python, rank_count
from everyrank._compare.api import compare
from everyrank._compare.records import UNKNOWN, Verdict
from everyrank._compare.runs import Script
from everyrank._watch.judge.phrases import printable

_MOST_STEPS = 1000


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "everyrank compare",
        usage="%(prog)s --nproc N [OPTIONS] (SCRIPT | -m MODULE) [ARGS]",
        description="Run a script's first steps on one rank and on N, and say where they differ.",
        epilog="Exit status: 0 if they train the same, 1 if they don't, 2 if it can't tell. What "
        "the script writes through Python, torch.save or safetensors is diverted or undone. What "
        "other native code or another program writes, or sends over a network, is not.",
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
    try:
        verdict = compare(port, reference, args.nproc, args.steps)
    except OSError as error:
        cause = "If the temporary folder is full, set TMPDIR to another."
        verdict = Verdict(UNKNOWN, "The runs could not be recorded", f"{error}.", cause)
    except Exception:  # Python's own status for this would say "different".
        traceback.print_exc()
        verdict = Verdict(UNKNOWN, "The comparison itself failed, as shown above")
    print(as_text(verdict).encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding))
    return verdict.status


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
