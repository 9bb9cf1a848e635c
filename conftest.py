"""How ``pytest --nbval notebooks`` compares a notebook's stored outputs with fresh ones."""

import functools
import os
from collections.abc import Generator
from pathlib import Path
from typing import Any

import nbformat
import pytest

from everyrank._base.lessons import SOLVED
from tools import devices, figures, kernels
from tools.exercises import Trial, trials, wrong_answers

CORE = ("ddp_basics", "object_collectives", "cifar_training")


class _Exercise(pytest.Item):
    """One folded answer, tried in the kernel that has just run its notebook."""

    def __init__(self, *, trial: Trial, **options: Any) -> None:
        super().__init__(**options)
        self.trial = trial

    def runtest(self) -> None:
        self.trial.run(self.parent.kernel.kc.execute_interactive)  # type: ignore[union-attr]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--warm", action="store_true", help="fork all but the core lessons' kernels")
    parser.addoption("--wrong-answers", action="store_true", help="try these too, in the kernel")


def pytest_configure(config: pytest.Config) -> None:
    os.environ.setdefault("EVERYRANK_CIFAR10", "generated")  # Or lessons would download it.
    config.option.nbval_current_env = True
    config.option.nbval_sanitize_with = str(Path(__file__).parent / "tools" / "sanitize.cfg")
    config.option.nbval_cell_timeout = 600


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    cells = [item for item in items if item.path.suffix == ".ipynb"]
    for notebook, last in {cell.parent: cell for cell in cells}.items():
        after = items.index(last) + 1
        items[after:after] = [
            _Exercise.from_parent(notebook, name=trial.name, trial=trial)  # type: ignore[arg-type]
            for trial in trials(nbformat.read(last.path, 4).cells, wrong_answers(last.path))
            if trial.verdict == SOLVED or config.option.wrong_answers
        ]
    # On an accelerator, cells still run and assert, but the stored text is the CPU's.
    if cells and devices.accelerator() is not None:
        for cell in cells:
            cell.options["check"] = False  # type: ignore[attr-defined]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    with pytest.MonkeyPatch.context() as patch:
        if item.path.suffix == ".ipynb":
            warm = item.config.option.warm and item.path.stem.partition("_")[2] not in CORE
            start = functools.partial(kernels.start, warm=warm)
            patch.setattr("jupyter_client.provisioning.local_provisioner.launch_kernel", start)
            patch.setattr("nbval.kernel.KernelManager", kernels.manager)
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: Any) -> Generator[None, None, None]:
    if not hasattr(item, "cell"):
        return (yield)
    # nbval runs every cell as In[1], but a hang's explanation names the cell by its number.
    number = f"get_ipython().execution_count = {item.cell.execution_count}"
    item.parent.kernel.kc.execute(number, silent=True, reply=True, timeout=60)
    yield
    if item.options["check"] and (loss := figures.faded(item.cell.outputs, item.test_outputs)):
        pytest.fail(loss)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    terminalreporter.write_line(devices.describe())
