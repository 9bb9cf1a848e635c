"""Prove that an exercise starts out open, passes when solved, and fails when answered wrongly.

An exercise is a cell to fill in, a cell that calls ``check``, and a text cell with two folded
answers. Each answer is run after the lesson, in the same kernel, followed by the check's cell.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from everyrank._lessons import OPEN, SOLVED, WRONG, LessonError

SOLUTION, MISTAKE = "Solution", "A plausible wrong answer"


_CHECK = re.compile(r"^ *check\(", re.MULTILINE)


class Trial(NamedTuple):
    name: str
    code: str
    verdict: str

    def run(self, execute: Callable[..., Any]) -> None:
        """Run this through a kernel client's ``execute_interactive``."""
        printed: list[str] = []

        def collect(message: dict[str, Any]) -> None:
            content = message["content"]
            printed.extend([content.get("text", ""), *content.get("traceback", [])])

        execute(self.code, output_hook=collect, timeout=300)
        text = "".join(printed)
        verdicts = re.findall(f"^({OPEN}|{WRONG}|{SOLVED})", text, re.MULTILINE)
        # A wrong answer that merely crashes, on a typing slip say, proves nothing about the check.
        slip = re.search(r"raised (Name|Syntax|Attribute|Import)Error", text)
        if verdicts != [self.verdict] or slip:
            raise LessonError(f"{self.name} should end in {self.verdict!r}, but printed:\n{text}")


def trials(cells: Sequence[Any]) -> list[Trial]:
    """Return what to try, given a notebook's executed cells."""
    found: list[Trial] = []
    for cell, after in zip(cells, [*cells[1:], None], strict=True):
        if cell.cell_type != "code" or not _CHECK.search(cell.source):
            continue
        name = f"exercise {len(found) // 2 + 1}"
        if not any(OPEN in output.get("text", "") for output in cell.outputs):
            raise LessonError(f"{name} must start out open: let it `raise NotImplementedError`")
        for title, verdict in ((MISTAKE, WRONG), (SOLUTION, SOLVED)):
            folded = re.search(
                rf"<summary>{title}</summary>(.*?)</details>", after.source if after else "", re.S
            )
            blocks = re.findall(r"```python\n(.*?)```", folded[1] if folded else "", re.S)
            if not blocks:
                raise LessonError(f"{name} needs code in `.. dropdown:: {title}` after its check")
            found.append(
                Trial(f"{name}: {title.lower()}", "\n".join([*blocks, cell.source]), verdict)
            )
    return found
