"""Rounding is never called a bug, and a small bug is not called rounding."""

import itertools
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent / "programs/touchy.py"
MODELS = ("convolutions", "attention", "experts", "scalar")
PRECISIONS = ("float32", "autocast", "pure")


def accused(comparisons, cases):
    verdicts = comparisons({case: ["--nproc", 3, SCRIPT, *case] for case in cases})
    return {case: verdict.text for case, verdict in verdicts.items() if verdict.status != 0}


def test_sound_ports_of_touchy_models_pass(comparisons):
    cases = [(model, precision, 0) for model in MODELS for precision in PRECISIONS[:2]]
    assert accused(comparisons, [*cases, ("experts", "pure", 4)]) == {}


@pytest.mark.slow
def test_they_pass_from_any_seed(comparisons):
    assert accused(comparisons, itertools.product(MODELS, PRECISIONS, range(1, 6))) == {}


def test_one_rank_that_weighs_a_little_too_much_is_found(comparisons):
    cases = [("attention", "float32", 0, 0.001), ("scalar", "autocast", 0, 0.2)]
    found = accused(comparisons, cases)
    assert [found.get(case, "")[:35] for case in cases] == [
        "Different. At step 1, the gradient "
    ] * 2
