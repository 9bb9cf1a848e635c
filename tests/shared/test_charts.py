"""The plots that take one call."""

import pytest
import torch
import torch.distributed as dist
from matplotlib.colors import to_hex

from everyrank import figures, launch, record, span

WORDS = {"title": "A finding", "alt": "What is seen."}


@pytest.fixture
def drawn(monkeypatch):
    found = []
    monkeypatch.setattr(figures, "show", lambda fig, alt: found.append(fig))
    return found


def test_curves_keep_their_values_and_ranks_their_colours(drawn):
    curves = {"rank 2, alone": torch.tensor([3.0, 1.0]), "mean": ([5, 7], [2, 0]), "one": [2, 2]}
    figures.show_curves(curves, reference="one", xlabel="step", **WORDS)
    [fig] = drawn
    rank, mean, reference = fig.axes[0].lines
    assert rank.get_xydata().tolist() == [[0, 3], [1, 1]]
    assert mean.get_xydata().tolist() == [[5, 2], [7, 0]]
    assert to_hex(rank.get_color()) == figures.rank_color(2).lower()
    assert reference.get_zorder() < mean.get_zorder()
    assert [text.get_text() for text in fig.legends[0].get_texts()] == list(curves)
    assert (fig.get_suptitle(), fig.axes[0].get_xlabel()) == ("A finding", "step")


def test_a_reference_must_be_one_of_the_curves():
    with pytest.raises(ValueError, match=r"No curve is named 'one'\. Choose from: two"):
        figures.show_curves({"two": [1]}, reference="one", **WORDS)


def test_the_parts_of_a_bar_are_stacked_and_their_total_written(drawn):
    bars = {"DDP": {"weights": 2, "state": 4}, "FSDP": {"state": 1}}
    figures.show_bars(bars, xlabel="GB", label="{:.1f} GB", **WORDS)
    [ax] = drawn[0].axes
    assert [(bar.get_x(), bar.get_width()) for bar in ax.patches] == [
        (0, 2),
        (0, 0),
        (2, 4),
        (0, 1),
    ]
    assert [text.get_text() for text in ax.texts] == ["6.0 GB", "1.0 GB"]


@pytest.mark.parametrize("bars", [{}, {"many": dict.fromkeys("abcde", 1)}])
def test_bars_that_cannot_be_told_apart_are_refused(bars):
    with pytest.raises(ValueError, match="at most 4 parts"):
        figures.show_bars(bars, xlabel="GB", **WORDS)


def meet():
    with span("step"):
        dist.barrier()


def test_named_timelines_are_stacked_on_one_clock(drawn):
    with record() as timeline:
        launch(meet)
    figures.show_timeline({"before": timeline, "after": timeline}, during="step", **WORDS)
    upper, lower = drawn[0].axes
    assert [ax.get_title("left") for ax in (upper, lower)] == ["before", "after"]
    assert upper.get_shared_x_axes().joined(upper, lower)
    assert len(lower.get_yticks()) == 2
