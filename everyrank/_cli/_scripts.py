"""Arguments of the commands that run a user's own script."""

import argparse
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence

from everyrank._base.errors import NoRoomError
from everyrank._base.launchers import size_variable
from everyrank._launch.limits import check_room


def add_script(parser: argparse.ArgumentParser) -> None:
    """Whatever follows the script's name is the script's own, so this comes last."""
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, by its name")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def rank_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    try:
        check_room(int(text), fork=False)
    except NoRoomError as error:
        raise argparse.ArgumentTypeError(f"{text} {error.problem}") from None
    if name := size_variable():
        raise argparse.ArgumentTypeError(
            f"a launcher has started the ranks already ({name} is set). Leave --nproc out"
        )
    return int(text)


def command_of(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[str]:
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        parser.error("name a script, or a module after -m")
    if not (args.module or os.path.exists(words[0])):
        hint = "Leave out `python`" if words[0].startswith("python") else "For a module, use -m"
        parser.error(f"there is no script {words[0]}. {hint}")
    return [*python(), "-m" if args.module else "--", *words]


def python() -> list[str]:
    """This interpreter with its options, except those that would keep it from our start-up file."""
    options = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    unbuffered = ["-u"] if getattr(sys.stdout, "write_through", False) else []
    return [sys.executable, *unbuffered, *(o for o in options if o not in ("-E", "-I", "-S"))]


def become(command: Sequence[str], environ: Mapping[str, str]) -> int:
    if os.name == "posix":
        # The script takes this process's place, so that a launcher's signals reach it.
        os.execve(command[0], list(command), environ)
    # Ctrl-C reaches the script by itself, and call() would kill it a moment later.
    signal.signal(signal.SIGINT, lambda *_: None)
    return subprocess.call(command, env=environ)
