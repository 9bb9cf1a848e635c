"""The short route through the course, for the site and the welcome page."""

import math
from collections.abc import Callable
from pathlib import Path

import nbformat

from everyrank._base.lessons import Lesson, LessonError, all_lessons

TITLE = "If you have an afternoon"
NAMES = {
    "devices",
    "collectives",
    "object_collectives",
    "ddp_basics",
    "cifar_training",
    "fsdp",
    "tensor_parallel",
    "hangs",
}
WORDS_A_MINUTE, LINES_A_MINUTE, ROUNDED_TO = 200, 20, 5


def lessons(root: Path) -> list[Lesson]:
    return [lesson for name, lesson in all_lessons(root).items() if name in NAMES]


def minutes(lesson: Lesson) -> int:
    """Estimate the time to read a lesson. Its notebook holds the scripts that it shows, too."""
    try:
        cells = nbformat.read(lesson.notebook, as_version=4).cells
    except (FileNotFoundError, ValueError, nbformat.ValidationError):
        raise LessonError(
            f"{lesson.notebook} cannot be read. Run: make notebooks LESSON={lesson.name}"
        ) from None
    words = sum(len(cell.source.split()) for cell in cells if cell.cell_type == "markdown")
    texts = [cell.source for cell in cells if cell.cell_type == "code"]
    texts += [output.get("text", "") for cell in cells for output in cell.get("outputs", [])]
    lines = sum(bool(line.strip()) for text in texts for line in text.splitlines())
    return ROUNDED_TO * math.ceil((words / WORDS_A_MINUTE + lines / LINES_A_MINUTE) / ROUNDED_TO)


def markdown(root: Path, link: Callable[[Lesson], str]) -> str:
    """Return the route's section, without its heading. It is empty if the route is."""
    if not (times := {lesson: minutes(lesson) for lesson in lessons(root)}):
        return ""
    hours, rest = divmod(sum(times.values()), 60)
    total = " ".join(f"{n} {unit}" for n, unit in ((hours, "h"), (rest, "min")) if n)
    steps = (f"{n}. {link(lesson)}, {times[lesson]} min" for n, lesson in enumerate(times, 1))
    return "\n\n".join(
        [
            f"These lessons are the core of the course. They take about {total} to read.",
            "\n".join(steps),
            f"A minute is {WORDS_A_MINUTE} words, or {LINES_A_MINUTE} lines of code or output, and "
            f"each time is rounded up to a multiple of {ROUNDED_TO}. Running the scripts and "
            "solving the exercises take longer.",
        ]
    )
