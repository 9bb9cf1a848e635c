"""``everyrank run NAME``: a lesson, as a script."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import metadata

from everyrank._base.lessons import LessonError, find_lesson
from everyrank._cli._scripts import become
from everyrank._torch.versions import OldTorchError, too_old


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        "everyrank run",
        description="Run a lesson. To keep its figures, set EVERYRANK_FIGURES to a folder.",
    )
    parser.add_argument("name", metavar="NAME", help="a name from `everyrank list`")
    try:
        lesson = find_lesson(parser.parse_args(argv).name)
    except LessonError as error:
        parser.error(str(error))
    if advice := too_old(metadata.version("torch")):
        raise OldTorchError(advice)
    return become([sys.executable, str(lesson.script)], os.environ)
