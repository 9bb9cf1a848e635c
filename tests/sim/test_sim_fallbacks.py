"""A notebook fails on the simulator if its ranks were on the CPU for no listed reason."""

import nbformat
import pytest

from everyrank._base.lessons import ROOT, all_lessons
from tools import fallbacks

CELLS = {
    "import os; from everyrank import launch; launch(int)": "passed",
    "launch(int, world_size=3)": "passed",  # There are two devices.
    'launch(int, device="cpu")': "passed",  # The lesson is listed for this text.
    "os.environ['EVERYRANK_DEVICE'] = 'cpu'; launch(int)": "fell back to the CPU, with 2 rank(s)",
}


def test_a_fall_back_fails_its_cell_and_so_does_a_notebook_with_no_group(suite_on_sim, tmp_path):
    for name, cells in (("01_collectives", list(CELLS)), ("02_idle", ["1"])):
        notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
        nbformat.write(notebook, tmp_path / f"{name}.ipynb")
    options = ["-p", "nbval.plugin", "-p", "tools.fallbacks", "--nbval-lax", "--nbval-current-env"]
    results = suite_on_sim(*options, tmp_path, SIM_DEVICES="2", numbered=True)
    expected = [*CELLS.values(), "saw no group in idle"]
    for (outcome, text), phrase in zip(results.values(), expected, strict=True):
        assert outcome == "passed" if phrase == "passed" else phrase in text, (phrase, text)


@pytest.mark.parametrize(
    ("lesson", "source", "fails"),
    [("fsdp", 'device="cpu"', True), ("ddp_basics", "run('torchrun ddp.py')", False)],
)
def test_too_few_devices_is_no_excuse_when_ranks_share(monkeypatch, lesson, source, fails):
    monkeypatch.setenv("SIM_DEVICES", "1")
    monkeypatch.setenv("EVERYRANK_SHARE_DEVICES", "1")
    assert fallbacks.fell_back({"backend": "cpu:gloo", "size": 2}, lesson, source) == fails


def test_every_listed_reason_still_has_its_cell():
    listed = [(name, text) for name, texts in fallbacks.ON_PURPOSE.items() for text in texts]
    assert [(name, text) for name, text in listed if text not in all_lessons()[name].read()] == []


def test_every_lesson_that_counts_devices_runs_on_one_and_on_two():
    chosen = (ROOT / "Makefile").read_text().partition("COUNT_MATTERS :=")[2].splitlines()[0]
    counting = {name for name, lesson in all_lessons().items() if "device_count()" in lesson.read()}
    assert counting <= set(chosen.split()) <= all_lessons().keys()
