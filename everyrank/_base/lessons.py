"""Find lessons by their stable names."""

import ast
import difflib
import re
from dataclasses import dataclass
from pathlib import Path

# A wheel carries the course's folders inside the package. A clone has them beside it.
_PACKED = Path(__file__).resolve().parents[1] / "_course"
ROOT = _PACKED if _PACKED.is_dir() else _PACKED.parents[1]

# Under ROOT: the page that a reader opens first, and the other pages.
WELCOME, PAGES = Path("notebooks/welcome.ipynb"), Path("docs")

# How the verdict on an exercise begins.
OPEN, WRONG, SOLVED = "This exercise is still open", "Not yet", "Solved"


class LessonError(Exception):
    """A lesson is missing or malformed. The message says what to do."""


@dataclass(frozen=True)
class Lesson:
    """The script ``tutorials/<part>/NN_<name>.py``."""

    script: Path

    @property
    def name(self) -> str:
        return self.script.stem.partition("_")[2]

    @property
    def part(self) -> str:
        return self.script.parent.name

    @property
    def root(self) -> Path:
        return self.script.parents[2]

    @property
    def notebook(self) -> Path:
        return self.root / "notebooks" / self.part / f"{self.script.stem}.ipynb"

    @property
    def title(self) -> str:
        return first_heading(ast.get_docstring(ast.parse(self.read())) or "", self.script)

    def read(self) -> str:
        return self.script.read_text(encoding="utf-8")


def first_heading(rst: str, path: Path) -> str:
    """Return the first underlined line of ``rst``, which was read from ``path``."""
    match = re.search(r"^ *(\S.*)\n([=\-~^*#])\2{2,}$", rst, re.MULTILINE)
    if match is None:
        raise LessonError(f"{path} has no title: begin with a line of text underlined with ===")
    return match[1]


def all_lessons(root: Path = ROOT) -> dict[str, Lesson]:
    """Return every lesson by name, in the order of the course."""
    lessons: dict[str, Lesson] = {}
    tutorials = root / "tutorials"
    for script in sorted(tutorials.rglob("*.py")):
        place = script.relative_to(tutorials)
        if any(piece.startswith(".") for piece in place.parts):
            continue
        if not re.fullmatch(r"[^/]+/\d\d_[a-z][a-z0-9_]*\.py", place.as_posix()):
            raise LessonError(f"{script} must be named like tutorials/<part>/01_some_name.py")
        lesson = Lesson(script)
        if lesson.name in lessons:
            raise LessonError(f"{lessons[lesson.name].script} and {script} need different names")
        lessons[lesson.name] = lesson
    return lessons


def find_lesson(name: str, root: Path = ROOT) -> Lesson:
    lessons = all_lessons(root)
    if name not in lessons:
        guess = "".join(f" Did you mean {n}?" for n in difflib.get_close_matches(name, lessons, 1))
        raise LessonError(f"No lesson is named {name!r}.{guess} Choose from: {', '.join(lessons)}")
    return lessons[name]
