"""This needs no rights, so it is not marked, and ``make test`` runs it."""

import nbformat

from everyrank._base.lessons import ROOT, find_lesson


def test_the_lesson_shows_the_shipped_sbatch_script():
    cells = nbformat.read(find_lesson("multi_node").notebook, as_version=4).cells
    shown = [output.get("text") for cell in cells for output in cell.get("outputs", [])]
    assert (ROOT / "examples/train.sbatch").read_text(encoding="utf-8") in shown
