"""Prove that an exercise starts out open, passes when solved, and fails when answered wrongly.

An exercise is a cell to fill in, a cell that calls ``check``, and a text cell with two folded
answers. More wrong answers are in ``tests/lessons/wrong_answers/<lesson>.py``, each under a line
``# %% what is wrong``. Each answer is run after the lesson, in the same kernel, followed by the
check's cell.
"""

import ast
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from everyrank._base.lessons import OPEN, SOLVED, WRONG, LessonError

SOLUTION, MISTAKE = "Solution", "A plausible wrong answer"
WRONG_ANSWERS = Path("tests/lessons/wrong_answers")

_CHECK = re.compile(r"^ *check\(", re.MULTILINE)


class Trial(NamedTuple):
    name: str
    code: str
    verdict: str
    says: str = ""

    def run(self, execute: Callable[..., Any]) -> None:
        """Run this through a kernel client's ``execute_interactive``."""
        printed: list[str] = []

        def collect(message: dict[str, Any]) -> None:
            content = message["content"]
            printed.extend([content.get("text", ""), *content.get("traceback", [])])

        execute(self.code, output_hook=collect, timeout=300)
        self.judge("".join(printed))

    def judge(self, text: str) -> None:
        verdicts = re.findall(f"^({OPEN}|{WRONG}|{SOLVED})", text, re.MULTILINE)
        # A wrong answer that merely crashes, on a typing slip say, proves nothing about the check.
        slip = re.search(r"raised (Name|Syntax|Attribute|Import)Error", text)
        if verdicts != [self.verdict] or slip or self.says not in text:
            expected = f"{self.verdict!r} {self.says}".strip()
            raise LessonError(f"{self.name} should end in {expected}, but printed:\n{text}")


def wrong_answers(notebook: Path) -> dict[str, str]:
    """Return the code of a lesson's other wrong answers, by their titles."""
    name = notebook.stem.partition("_")[2]
    file = notebook.parent.parent.parent / WRONG_ANSWERS / f"{name}.py"
    pieces = re.split(r"(?m)^# %% (.+)\n", file.read_text("utf-8") if file.is_file() else "")
    return dict(zip(pieces[1::2], pieces[2::2], strict=True))


def trials(cells: Sequence[Any], others: dict[str, str] | None = None) -> list[Trial]:
    """Return what to try, given a notebook's executed cells. ``others`` answer the last check."""
    found: list[Trial] = []
    checks = [
        (cell, after)
        for cell, after in zip(cells, [*cells[1:], None], strict=True)
        if cell.cell_type == "code" and _CHECK.search(cell.source)
    ]
    for number, (cell, after) in enumerate(checks, 1):
        name = f"exercise {number}"
        if not any(OPEN in output.get("text", "") for output in cell.outputs):
            raise LessonError(f"{name} must start out open: let it `raise NotImplementedError`")
        mistake, solution = (_folded(title, after, name) for title in (MISTAKE, SOLUTION))
        wrong = {MISTAKE.lower(): mistake} | ((others or {}) if number == len(checks) else {})
        for title, code in wrong.items():
            found.append(Trial(f"{name}: {title}", f"{code}\n{cell.source}", WRONG))
        if code := _without_returns(solution):
            forgetful = f"{code}\n{cell.source}"
            found.append(Trial(f"{name}: no return", forgetful, WRONG, "needs a `return`"))
        found.append(Trial(f"{name}: solution", f"{solution}\n{cell.source}", SOLVED))
    return found


def _folded(title: str, cell: Any, name: str) -> str:
    folded = re.search(
        rf"<summary>{title}</summary>(.*?)</details>", cell.source if cell else "", re.S
    )
    if not (blocks := re.findall(r"```python\n(.*?)```", folded[1] if folded else "", re.S)):
        raise LessonError(f"{name} needs code in `.. dropdown:: {title}` after its check")
    return "\n".join(blocks)


class _Forget(ast.NodeTransformer):
    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Expr(node.value) if node.value else node


def _without_returns(solution: str) -> str:
    """Return the solution as one who forgets ``return`` writes it, or nothing if it has none."""
    before = ast.unparse(ast.parse(solution))
    after = ast.unparse(_Forget().visit(ast.parse(solution)))
    return after if after != before else ""
