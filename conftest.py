"""How ``pytest --nbval notebooks`` compares a notebook's stored outputs with fresh ones."""

from pathlib import Path
from typing import Any

import nbformat
import pytest

from tools import devices
from tools.exercises import Trial, trials, wrong_answers


class _Exercise(pytest.Item):
    """One folded answer, tried in the kernel that has just run its notebook."""

    def __init__(self, *, trial: Trial, **options: Any) -> None:
        super().__init__(**options)
        self.trial = trial

    def runtest(self) -> None:
        self.trial.run(self.parent.kernel.kc.execute_interactive)  # type: ignore[union-attr]


def pytest_configure(config: pytest.Config) -> None:
    config.option.nbval_current_env = True
    config.option.nbval_sanitize_with = str(Path(__file__).parent / "tools" / "sanitize.cfg")
    config.option.nbval_cell_timeout = 600


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    cells = [item for item in items if item.path.suffix == ".ipynb"]
    for notebook, last in {cell.parent: cell for cell in cells}.items():
        after = items.index(last) + 1
        items[after:after] = [
            _Exercise.from_parent(notebook, name=trial.name, trial=trial)  # type: ignore[arg-type]
            for trial in trials(nbformat.read(last.path, 4).cells, wrong_answers(last.path))
        ]
    # On an accelerator, cells still run and assert, but the stored text is the CPU's.
    if cells and devices.accelerator() is not None:
        for cell in cells:
            cell.options["check"] = False  # type: ignore[attr-defined]


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call(item: Any) -> None:
    """nbval runs every cell as ``In[1]``, but a hang's explanation names the cell by its number."""
    if hasattr(item, "cell"):
        number = f"get_ipython().execution_count = {item.cell.execution_count}"
        item.parent.kernel.kc.execute(number, silent=True, reply=True, timeout=60)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    terminalreporter.write_line(devices.describe())
