import io
import os
import subprocess
import sys

import matplotlib
import numpy as np
import pytest
from matplotlib.colors import to_hex
from PIL import Image

from everyrank import figures


@pytest.fixture
def shown(monkeypatch):
    images = []
    monkeypatch.setattr(figures, "_sink", lambda png, alt, width: images.append((png, alt)))
    return images


def chart():
    fig, ax = figures.subplots()
    for rank in range(4):
        ax.plot([0, rank, 1], label=f"rank {rank}")
    ax.set(title="Ranks meet", xlabel="step")
    ax.legend()
    return fig


def test_lines_take_the_colours_of_the_ranks_in_order():
    drawn = [to_hex(line.get_color()) for line in chart().axes[0].lines]
    assert drawn == [figures.rank_color(rank).lower() for rank in range(4)]
    assert len({figures.rank_color(rank) for rank in range(8)}) == 8
    assert figures.rank_color(9) == figures.rank_color(1)


def test_a_negative_rank_has_no_colour():
    with pytest.raises(ValueError, match="0 or more"):
        figures.rank_color(-1)


def test_subplots_takes_pyplots_arguments():
    fig, (left, right) = figures.subplots(1, 2, sharey=True, figsize=(4, 2))
    assert left.get_shared_y_axes().joined(left, right)
    assert tuple(fig.get_size_inches()) == (4, 2)


def test_a_chart_is_small_and_opaque_and_leaves_the_readers_settings_alone(shown):
    with matplotlib.rc_context({"savefig.transparent": True, "figure.facecolor": "red"}):
        before = dict.copy(matplotlib.rcParams)
        figures.show(chart(), alt="Four lines\n   meet.")
        assert dict.copy(matplotlib.rcParams) == before
    [(png, alt)] = shown
    assert alt == "Four lines meet."
    assert len(png) < 40_000
    assert Image.open(io.BytesIO(png)).convert("RGBA").getpixel((0, 0)) == (255, 255, 255, 255)


def test_a_photograph_keeps_its_colours(shown):
    fig, ax = figures.subplots()
    ax.imshow(np.random.default_rng(0).random((32, 32, 3)))
    figures.show(fig, alt="Noise.")
    assert len(Image.open(io.BytesIO(shown[0][0])).getcolors(10**6)) > 1000


@pytest.mark.parametrize("alt", ["", " \n", None])
def test_alt_text_is_required(alt):
    with pytest.raises(ValueError, match="alt must say"):
        figures.show(figures.subplots()[0], alt=alt)


def test_axes_are_not_a_figure():
    with pytest.raises(TypeError, match="not Axes"):
        figures.show(figures.subplots()[1], alt="Nothing.")


def test_a_script_saves_its_figures_without_a_window_or_a_warning(tmp_path):
    code = (
        "import sys; from everyrank import figures\n"
        "for alt in 'AB': figures.show(figures.subplots()[0], alt=alt)\n"
        "assert 'matplotlib.pyplot' not in sys.modules"
    )
    env = os.environ | {"EVERYRANK_FIGURES": str(tmp_path / "new"), "RANK": "0"}
    done = subprocess.run(
        [sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    saved = sorted((tmp_path / "new").iterdir())
    assert len(saved) == 2
    assert all(str(path) in done.stdout for path in saved)


def test_the_figures_of_an_earlier_script_are_kept(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("EVERYRANK_FIGURES", str(tmp_path))
    earlier = [tmp_path / f"figure_{number}.png" for number in range(1, 100)]
    for path in earlier:
        path.write_text("another lesson's")
    figures.show(figures.subplots()[0], alt="Empty.")
    assert {path.read_bytes() for path in earlier} == {b"another lesson's"}
    assert (tmp_path / "figure_100.png").read_bytes().startswith(b"\x89PNG")
    assert str(tmp_path / "figure_100.png") in capsys.readouterr().out


@pytest.mark.parametrize(("rank", "folder", "says"), [("1", "out", False), ("0", "", True)])
def test_only_rank_0_saves_and_only_when_asked(tmp_path, monkeypatch, capsys, rank, folder, says):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("EVERYRANK_FIGURES", folder)
    figures.show(figures.subplots()[0], alt="Empty.")
    assert not list(tmp_path.iterdir())
    assert ("set EVERYRANK_FIGURES" in capsys.readouterr().out) == says
