"""Make notebooks/ from tutorials/, or check that the two agree.

python -m tools.notebooks            # execute every lesson and write its notebook
python -m tools.notebooks NAME ...   # only these lessons; no other lesson is touched
python -m tools.notebooks --check    # compare without executing

Each also makes or checks the welcome page.
"""

import argparse
import itertools
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError, CellTimeoutError, DeadKernelError
from nbformat import NotebookNode, v4

from everyrank._base.lessons import ROOT, WELCOME, Lesson, LessonError, all_lessons, find_lesson
from tools import ENVIRONMENT, METADATA, welcome
from tools.exercises import trials, wrong_answers
from tools.markdown import cells
from tools.welcome import guides

# A notebook may be downloaded alone, so this comes before its first import.
_SETUP = """\
# This cell only checks that the course's package is installed.
try:
    import everyrank
except ModuleNotFoundError:
    raise ModuleNotFoundError(
        "This lesson needs the course's helper. Run `%pip install PATH` in a cell, with the path "
        "of a clone of everyrank, or git+ and its URL. Then restart the kernel."
    ) from None"""
_NBVAL_MARKER = re.compile(r"#\s*(NBVAL_|PYTEST_VALIDATE_)")


def build(lesson: Lesson) -> None:
    """Execute the lesson and replace its notebook. On failure, the old notebook stays."""
    new_cell = {"markdown": v4.new_markdown_cell, "code": v4.new_code_cell}
    notebook = v4.new_notebook()
    for number, (kind, source) in enumerate(_cells(lesson)):
        notebook.cells.append(new_cell[kind](source, id=f"cell-{number}"))
    _execute(notebook, lesson)
    notebook.metadata = nbformat.from_dict(METADATA)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = _merge_streams(cell.outputs)
            if fault := _fault(cell):
                raise LessonError(f"{lesson.script}: {fault}")
    lesson.notebook.parent.mkdir(parents=True, exist_ok=True)
    partial = lesson.notebook.with_suffix(f".{os.getpid()}.partial")
    nbformat.write(notebook, partial)
    partial.replace(lesson.notebook)


def check(root: Path = ROOT) -> list[str]:
    """Return a message for each way in which the notebooks differ from the scripts."""
    lessons = all_lessons(root).values()
    problems = [
        f"{lesson.notebook.relative_to(root)} {problem}\n"
        f"  Edit only {lesson.script.relative_to(root)}, "
        f"then run: make notebooks LESSON={lesson.name}"
        for lesson in lessons
        if (problem := _problem(lesson.notebook, lesson))
    ]
    problems += [
        f"{guide.relative_to(root)} {problem}\n  It is written by hand: mend it, and run it afresh"
        for guide in guides(root)
        if (problem := _problem(guide))
    ]
    stored = set(root.glob("notebooks/**/*.ipynb")) - {root / WELCOME, *guides(root)}
    for path in sorted(stored - {lesson.notebook for lesson in lessons}):
        if path.parent.name != ".ipynb_checkpoints":
            problems.append(f"{path.relative_to(root)} has no script: move or delete it")
    return problems


def _cells(lesson: Lesson) -> list[tuple[str, str]]:
    """Return the lesson's cells, with the setup between the introduction and the first section."""
    (_, opening), *rest = cells(lesson)
    introduction, *section = re.split(r"\n\n(?=## )", opening, maxsplit=1)
    return [
        ("markdown", introduction),
        ("code", _SETUP),
        *(("markdown", s) for s in section),
        *rest,
    ]


def _execute(notebook: NotebookNode, lesson: Lesson) -> None:
    with tempfile.TemporaryDirectory() as folder:
        manager = AsyncKernelManager(
            # With no folders to search, the kernel is this Python, whatever others are installed.
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            # Sockets in a private folder: builds that run at once cannot race for a port.
            transport="ipc",
            ip=f"{folder}/.kernel",
        )
        client = NotebookClient(notebook, km=manager, timeout=600, record_timing=False)
        try:
            with client.setup_kernel(cwd=folder, env=os.environ | ENVIRONMENT, cleanup_kc=True):
                for index, cell in enumerate(notebook.cells):
                    client.execute_cell(cell, index, client.code_cells_executed + 1)
                kernel: Any = client.kc
                for trial in trials(notebook.cells, wrong_answers(lesson.notebook)):
                    trial.run(run_sync(kernel.execute_interactive))
        except (CellExecutionError, CellTimeoutError, DeadKernelError) as error:
            plain = re.sub(r"\x1b\[[\d;]*m", "", str(error))
            raise LessonError(f"{lesson.script} failed:\n{plain}") from None


def _merge_streams(outputs: list[NotebookNode]) -> list[NotebookNode]:
    """Join neighbouring pieces of a stream, which the kernel cuts by the clock."""
    merged: list[NotebookNode] = []
    for output in outputs:
        if merged and output.output_type == "stream" and merged[-1].get("name") == output.name:
            merged[-1].text += output.text
        else:
            merged.append(output)
    return merged


def _fault(cell: NotebookNode) -> str | None:
    """Say why a code cell is unfit to be stored, if it is."""
    where = f"the cell that begins {''.join(cell.source.splitlines()[:1])!r}"
    if cell.execution_count is None:
        return f"{where} was not executed"
    if cell.metadata.get("tags") or _NBVAL_MARKER.search(cell.source):
        return f"{where} has a tag or comment that could exempt it from nbval's comparison"
    for output in cell.outputs:
        if output.get("name") == "stderr":
            return f"{where} wrote to stderr. Mend the cause, or print to stdout:\n{output.text}"
        if "image/png" in output.get("data", {}) and not output.metadata.get("image/png", {}).get(
            "alt"
        ):
            return f"{where} shows an image without alt text: use figures.show(fig, alt=...)"
    return None


def _problem(path: Path, lesson: Lesson | None = None) -> str | None:
    """Say what is wrong with a lesson's notebook, or with a guide, which has no script."""
    if not path.is_file():
        return "is missing"
    try:
        notebook = nbformat.read(path, as_version=4)
    except (ValueError, nbformat.ValidationError) as error:
        return f"cannot be read: {error}"
    stored = [(cell.cell_type, cell.source) for cell in notebook.cells]
    wanted = _cells(lesson) if lesson else stored
    for number, (old, new) in enumerate(itertools.zip_longest(stored, wanted), 1):
        if old != new:
            return f"differs from its script in cell {number}: {(new or old)[1][:60]!r}"
    for cell in notebook.cells:
        if cell.cell_type == "code" and (fault := _fault(cell)):
            return f"is not valid: {fault}"
    code = [source for kind, source in stored if kind == "code"]
    if code and not re.search(r"(?m)(^| )# \w", code[0]):
        return "needs a comment in its first code cell, to say what that cell is for"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--check", action="store_true")
    options = parser.parse_args()
    lessons = [find_lesson(name) for name in options.names or all_lessons()]
    if options.check:
        stale = [f"{WELCOME} is out of date. Run: make welcome"] * (not welcome.is_current(ROOT))
        if problems := check() + stale:
            raise LessonError("\n".join(problems))
        print(f"{len(all_lessons())} notebooks match their scripts")
        return
    for lesson in lessons:
        build(lesson)
        print(f"wrote {lesson.notebook.relative_to(ROOT)}", flush=True)
    welcome.update(ROOT)


if __name__ == "__main__":
    try:
        main()
    except LessonError as error:
        sys.exit(str(error))
