"""The lessons that read CIFAR-10 hold for photographs, and not only for the generated shapes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from everyrank import examples
from everyrank._base.lessons import all_lessons
from everyrank.cifar import load_cifar10, normalize

READERS = [
    name
    for name, lesson in all_lessons().items()
    if re.search(r"\b(lesson_data|load_cifar10)\(", lesson.read())
]


def test_the_readers_are_all_the_lessons_that_show_generated_shapes():
    lessons = all_lessons().values()
    shown = [x.name for x in lessons if "Generated shapes" in x.notebook.read_text("utf-8")]
    assert READERS and shown == READERS


def test_whitening_evens_out_images_whose_colour_has_no_fine_detail():
    torch.manual_seed(0)
    colour = nn.functional.interpolate(150 * torch.rand(64, 3, 4, 4), size=32, mode="bilinear")
    images = (colour + 100 * torch.rand(64, 1, 32, 32)).to(torch.uint8)
    whitening = examples.load("cifar_fast.py").whitening(images)

    assert whitening.norm(dim=1).max() ** -2 < 1e-4  # The least variance, as in photographs
    filters = whitening.float().reshape(12, 3, 2, 2)
    features = nn.functional.conv2d(normalize(images), filters, stride=2)
    assert features.square().mean(dim=(0, 2, 3)).tolist() == pytest.approx([1] * 12, abs=0.01)


@pytest.fixture(scope="module")
def real_data():
    named = os.environ.get("EVERYRANK_CIFAR10")
    if not named or named == "generated":
        pytest.skip("EVERYRANK_CIFAR10 names no CIFAR-10 archive or folder")
    path = Path(named).expanduser().resolve()
    return path, load_cifar10(path).name


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
def test_a_lesson_holds_on_real_data(name, real_data, tmp_path):
    path, source = real_data
    done = subprocess.run(
        [sys.executable, "-m", "everyrank", "run", name],
        env=os.environ | {"EVERYRANK_CIFAR10": str(path), "EVERYRANK_FIGURES": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"Figure: {source}: " in done.stdout and "Generated shapes" not in done.stdout
    assert "This exercise is still open" in done.stdout
