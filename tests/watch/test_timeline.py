"""What a recording holds, and how it is drawn and exported."""

import itertools
import json
import time

import pytest
import torch
import torch.distributed as dist
from matplotlib.backends.backend_agg import FigureCanvasAgg
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from everyrank import Event, RankError, Timeline, figures, launch, record, span
from everyrank._draw.colors import tint
from everyrank._trace.recorder import Recording
from everyrank._trace.time_use import TimeUse


def program():
    rank, x = dist.get_rank(), torch.ones(5)
    pair = dist.new_group([1, 2])
    model = DistributedDataParallel(nn.Linear(3, 2))
    with span("step"):
        with span("backward"):
            model(torch.ones(3)).sum().backward()
        dist.all_gather_single(torch.ones(15), x)
        dist.reduce_scatter_single(x, torch.ones(15))
        if rank:
            dist.broadcast(x.double(), 1, pair)
        if rank == 2:
            dist.send(x, 0)
        if rank == 0:
            dist.recv(x)
    with span("overlap"):
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]
        while not all(work.is_completed() for work in works):
            time.sleep(0.01)
        dist.barrier()
        with span("later"):
            for work in works:
                work.wait()


@pytest.fixture(scope="module")
def timeline():
    with record() as recorded:
        launch(program, world_size=3, device="cpu")
    return recorded


def test_each_operation_has_its_name_group_bytes_and_peer(timeline):
    def calls(rank):
        events = timeline.collectives(rank=rank, during="step")
        return [(e.name, e.group, e.bytes, e.peer) for e in events]

    world = (0, 1, 2)
    common = [(n, world, b, None) for n, b in [("all_reduce", 32), ("all_gather", 60)]]
    common += [("reduce_scatter", world, 60, None)]
    assert calls(0) == [*common, ("recv", world, 20, 2)]
    assert calls(2) == [*common, ("broadcast", (1, 2), 40, None), ("send", world, 20, 0)]


def test_no_rank_ends_a_collective_before_all_have_begun(timeline):
    gathers = timeline.collectives("all_gather", during="step")
    assert len(gathers) == 3
    assert max(e.start for e in gathers) <= min(e.end for e in gathers)


def test_an_async_operation_ends_when_it_completes_not_when_it_is_waited_for(timeline):
    first = timeline.collectives("all_reduce", rank=0, during="overlap")[0]
    assert first.end < timeline.spans("later", rank=0)[0].start


def test_an_unknown_span_is_an_error_that_lists_the_known(timeline):
    with pytest.raises(ValueError, match=r"'stpe'.*'backward', 'later', 'overlap', 'step'"):
        timeline.collectives(during="stpe")


def test_only_successful_launches_inside_the_block_are_recorded():
    with record() as outer:
        launch(dist.barrier, device="cpu", explain=False)
        with record() as inner:
            launch(dist.barrier, device="cpu")
        with pytest.raises(RankError):
            launch(lambda: (dist.barrier(), 1 / 0), device="cpu")
    launch(dist.barrier, device="cpu")
    with span("outside a rank"):
        pass
    assert (len(outer.collectives()), len(inner.collectives()), outer.spans()) == (4, 2, [])


def test_the_chrome_trace_has_every_event_and_no_track_overlaps(timeline, tmp_path):
    timeline.save_chrome_trace(tmp_path / "trace.json")
    entries = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [entry for entry in entries if entry["ph"] == "X"]
    events = timeline.collectives() + timeline.spans()
    assert sorted((s["pid"], s["name"], s["ts"]) for s in slices) == sorted(
        (e.rank, e.name, e.start * 1e6) for e in events
    )
    for a, b in itertools.pairwise(slices):
        if (a["pid"], a["tid"]) == (b["pid"], b["tid"]):
            assert a["ts"] + a["dur"] <= b["ts"] + 1e-3


def test_the_figure_has_a_bar_for_each_event(timeline):
    _, ax = figures.subplots()
    figures.draw_timeline(ax, timeline, during="step")
    bars = sum(len(alike.get_paths()) for alike in ax.collections)
    assert bars == len(timeline.collectives(during="step")) + 3
    assert [label.get_text() for label in ax.get_yticklabels()] == ["rank 0", "rank 1", "rank 2"]


def test_a_name_is_drawn_as_text_where_it_fits_and_bars_cost_no_artist_each():
    timeline = Timeline()
    short = [Event(0, f"step {n}", (), 0, 1 + n / 2000, 1 + (n + 1) / 2000) for n in range(2000)]
    timeline._add({0: Recording([Event(0, "cost $5_$", (), 0, 1e-9, 1), *short], TimeUse())}, 1)
    fig, ax = figures.subplots()
    figures.draw_timeline(ax, timeline)
    renderer = FigureCanvasAgg(fig).get_renderer()
    fig.draw(renderer)
    assert [text.get_text() for text in ax.artists[0].fitting(renderer)] == ["cost $5_$"]
    assert len(ax.get_children()) < 20


def test_a_placement_colours_each_value_by_the_rank_that_held_it():
    _, ax = figures.subplots()
    figures.draw_placement(ax, [torch.tensor([1]), torch.tensor([2])], [[2, 3], None])
    blue, orange = (tint(figures.rank_color(rank), 0.5) for rank in range(2))
    faces = [patch.get_facecolor()[:3] for patch in ax.patches]
    assert faces == [blue, orange, (0.87, 0.87, 0.87), orange]
    with pytest.raises(ValueError, match="too big to draw"):
        figures.draw_placement(ax, [torch.ones(100)], [None])
