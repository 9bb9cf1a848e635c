"""The records of a job that is watched from inside: their bounds, their form, and their judging."""

import dataclasses
import json
import queue
import random
import runpy
import subprocess
import sys
from pathlib import Path
from threading import get_ident
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from everyrank._base.channel import StoreChannel
from everyrank._cli import main
from everyrank._guard import saved as folder
from everyrank._guard.link import Link
from everyrank._guard.monitor import Monitor
from everyrank._guard.packing import gather_states, pack, ranks_in, ranks_text
from everyrank._guard.store_matching import StoreMatcher
from everyrank._hangs import find_fault
from everyrank._hangs.outlook import find_reprieve
from everyrank._trace import call_log, queued
from everyrank._trace.records import Op, Series, State, Terms, as_ranks
from everyrank._trace.sampler import Sampler

hung_job = runpy.run_path(Path(__file__).parents[2] / "benchmarks/_large_job.py")["hung_job"]
ONE, TWO = (Series("collective", name, (0, 1)) for name in "12")


def op(series, index=0, size=1, **fields):
    terms = Terms("all_reduce", (("float32", (size,)),))
    return Op("all_reduce", series, terms, series.ranks, index=index, **fields)


def waiting(call, *others, **fields):
    begun = [(each.series, each.index + 1) for each in (call, *others)]
    return State(begun, set(), waits=[call], history=[call, *others], blocked_for=9, **fields)


def test_any_list_of_ranks_survives_packing():
    draw = random.Random(0)
    for _ in range(300):
        ranks = tuple(draw.sample(range(-1, 90), draw.randrange(80)))
        for each in (ranks, tuple(sorted(ranks))):
            assert ranks_in(ranks_text(each)) == each and hash(as_ranks(each)) == hash(each)
    assert len(ranks_text(tuple(range(3, 4096, 8)))) < 20


def test_a_large_groups_state_survives_the_store():
    channel, series = StoreChannel(dist.HashStore()), Series("collective", "0", as_ranks(range(99)))
    state = waiting(op(series), refused=op(series), held={(series, 0)})
    channel.post("0.state", pack(state))
    assert gather_states(channel, [0]) == {0: state}


def test_calls_that_are_issued_but_cannot_start_do_not_count_as_made():
    def states(**fields):
        return {
            rank: waiting(op(first), op(second), queued=True, **fields and {"held": {(second, 0)}})
            for rank, (first, second) in enumerate([(ONE, TWO), (TWO, ONE)])
        }

    assert find_fault(states(), strict=False) is None
    assert find_fault(states(held=True), strict=False).kind == "cycle"


def test_calls_that_nobody_compared_are_found_to_differ_once_a_rank_waits_in_them():
    assert find_fault({r: waiting(op(ONE, size=3)) for r in range(2)}, strict=False) is None
    fault = find_fault({r: waiting(op(ONE, size=3 + r)) for r in range(2)}, strict=False)
    assert (fault.kind, fault.series) == ("mismatch", ONE)


def test_a_log_is_bounded_and_what_it_leaves_out_accuses_nobody(monkeypatch):
    monkeypatch.setattr(call_log, "MOST_SERIES", 10)
    monkeypatch.setattr(call_log, "MOST_PENDING", 10)
    log = call_log.CallLog(0, 2, strict=False)
    for tag in range(500):
        log.begin(call := op(Series("message", "0", (0, 1), tag)))
        log.track(call_log.Pending(call, object(), [], False, lambda: None))
    assert len(log.counts) == len(log.last_on) == len(log.pending) == 10
    assert len(log.history()) <= 220 and log.full

    uncounted = State([], set(), returned=True, full=True)
    assert find_fault({0: waiting(op(ONE)), 1: uncounted}) is None
    assert find_fault({0: waiting(op(ONE)), 1: dataclasses.replace(uncounted, full=False)})


def test_the_store_holds_a_bounded_number_of_calls_and_still_sees_a_difference(monkeypatch):
    monkeypatch.setattr("everyrank._guard.store_matching._SLOTS", 8)
    store = dist.HashStore()
    link = Link(lambda: store)
    first, second = (
        StoreMatcher(link, call_log.CallLog(rank, 2, strict=False)) for rank in range(2)
    )
    for index in range(100):
        for series in (ONE, TWO):
            assert all(matcher.agrees(op(series, index, index)) for matcher in (first, second))
    assert first.agrees(op(ONE, 100)) and not second.agrees(op(ONE, 100, size=2))
    link.close()
    assert store.num_keys() == 8


@pytest.fixture
def matchers():
    store = dist.HashStore()
    link = Link(lambda: store)
    yield [StoreMatcher(link, call_log.CallLog(rank, 2, strict=False)) for rank in range(2)]
    link.close()


def test_a_call_on_a_device_is_compared_without_holding_the_host_up(matchers):
    calls = [op(ONE, size=1 + rank, on_device=True) for rank in range(2)]
    assert all(matcher.agrees(call) for matcher, call in zip(matchers, calls, strict=True))
    matchers[0].link.has("what was told before")
    assert [matcher.call_log.refused for matcher in matchers] == [None, calls[1]]


@pytest.mark.skipif(sys.platform != "linux", reason="memfd")
@pytest.mark.parametrize("one_machine", [True, False])
def test_ranks_of_one_machine_move_from_the_store_to_memory(matchers, tmp_path, one_machine):
    first, second = matchers
    first.meet()
    if not one_machine:  # There, the same process number and descriptor may be anything.
        (tmp_path / "other").write_text("somebody's")
        (tmp_path / "fd").symlink_to(tmp_path / "other")
        first.link.post("memory", (str(tmp_path / "fd"), "everyrank-0123"))
    second.meet(), first.meet()
    keys = first.link.store.num_keys()
    assert first.agrees(op(ONE)) and not second.agrees(op(ONE, size=2))
    assert (first.link.store.num_keys() == keys) == one_machine
    assert one_machine or (tmp_path / "other").read_text() == "somebody's"
    first.close()


def test_no_device_is_asked_anything_while_a_graph_is_captured(monkeypatch):
    class Graph:
        def capture_begin(self, pool=None): ...
        def capture_end(self): ...

    assert callable(torch.cuda.CUDAGraph.capture_begin and torch.cuda.CUDAGraph.capture_end)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    asked, graph = [], Graph()
    work = SimpleNamespace(is_completed=lambda: asked.append(1) or True)
    with queued.minding_graphs():
        graph.capture_begin(pool=None)
        assert not queued.is_complete(work) and queued.mark() is None and not asked
        graph.capture_end()
        assert queued.is_complete(work)


@pytest.mark.parametrize("make", [Monitor, lambda log, channel: Sampler(log)])
def test_our_threads_bind_the_ranks_device_before_they_touch_an_event(monkeypatch, make):
    bound, asked = {}, queue.SimpleQueue()
    monkeypatch.setattr(queued, "device", torch.device("cuda", 3))
    monkeypatch.setattr(
        torch.accelerator, "set_device_index", lambda to: bound.update({get_ident(): to.index})
    )
    log = call_log.CallLog(0, 2)
    log.waiting[get_ident()] = []
    event = SimpleNamespace(is_completed=lambda: asked.put(bound.get(get_ident())))
    log.track(call_log.Pending(op(ONE, on_device=True), event, [], False, lambda: True))
    thread = make(log, StoreChannel(dist.HashStore()))
    try:
        assert asked.get(timeout=60) == 3
    finally:
        thread.stop()
    log.sweep()
    assert get_ident() not in bound  # The program's own threads are left as they are.


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ({}, None),
        ({"timeout": 10.0}, "timeout"),
        ({"at_work": True}, "at work"),
        ({"history": [op(TWO, 5, on_device=True)]}, "accelerator"),
    ],
)
def test_only_a_deadlock_that_nothing_can_come_of_ends_a_job(change, kind):
    states = {0: waiting(op(ONE)), 1: dataclasses.replace(waiting(op(TWO)), **change)}
    reprieve = find_reprieve(find_fault(states, strict=False), states, 2)
    assert (reprieve and reprieve.kind) == kind


@pytest.mark.parametrize(("ending", "kind"), [("process", None), ("group", "at work")])
def test_a_rank_that_has_only_destroyed_its_group_may_be_saving(ending, kind):
    states = {0: waiting(op(ONE)), 1: State([], set(), returned=True, ending=ending)}
    reprieve = find_reprieve(find_fault(states, strict=False), states, 2)
    assert (reprieve and reprieve.kind) == kind


@pytest.fixture
def kept(tmp_path):
    folder.write(str(tmp_path), 1, hung_job(16, culprit=9), [])
    return tmp_path / "records.json"


def test_a_large_job_fits_on_one_screen_and_needs_no_torch(tmp_path):
    folder.write(str(tmp_path), 1, hung_job(1024, culprit=77), [])
    code = "import sys; from everyrank._cli import main; main(); assert 'torch' not in sys.modules"
    found = json.loads(
        subprocess.check_output([sys.executable, "-c", code, "explain", tmp_path, "--json"])
    )
    lines = found["explanation"].splitlines()
    assert found["culprits"] == [77] and "`if peak > limit`" in " ".join(lines)
    assert len(lines) <= 40 and max(map(len, lines)) <= 100


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_records_as_an_editor_saves_them_read_the_same(kept, capsys, encoding):
    main(["explain", str(kept.parent)])
    expected = capsys.readouterr().out
    text = json.dumps(json.loads(kept.read_text()), indent=1).replace("\n", "\r\n")
    kept.write_bytes(text.encode(encoding))
    assert main(["explain", str(kept.parent)]) == 0 and capsys.readouterr().out == expected


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda text: text[:900], "cut short, damaged"),
        (lambda text: "[]", "cut short, damaged"),
        (lambda text: text.replace('"world_size": 16', '"world_size": 99999999999'), "claims"),
        (lambda text: text.replace("[[0, 16, 1]]", "[[0, 9999999999999, 1]]"), "more than"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "Upgrade"),
    ],
)
def test_damaged_records_get_a_clear_error(kept, capsys, change, said):
    kept.write_text(change(kept.read_text()))
    assert main(["explain", str(kept.parent)]) == 1 and said in capsys.readouterr().err


def test_text_from_records_cannot_steer_the_terminal(kept, capsys):
    kept.write_text(kept.read_text().replace("peak", r"\\u001b[2J"))
    assert main(["explain", str(kept.parent)]) == 0
    assert "?[2J" in capsys.readouterr().out
