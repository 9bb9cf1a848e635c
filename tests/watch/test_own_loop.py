"""``record()`` around a program's own loop."""

import json
import socket
from collections import deque
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from everyrank import launch, record, span
from everyrank._trace import exchange, hooks

pytestmark = pytest.mark.usefixtures("plain_environment")


def ranks_of(timeline):
    return sorted(event.rank for event in timeline.collectives("all_reduce"))


def add_up():
    dist.all_reduce(torch.ones(1))


def test_a_script_that_makes_and_destroys_its_group_in_the_block_gets_every_rank(python):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "WORLD_SIZE": 2}
    # Without torchrun's agent, the store ends when rank 0 does.
    script = Path(__file__).parent / "programs" / "own_loop.py"
    for process in python(script, each=[job | {"RANK": rank} for rank in range(2)]):
        assert process.returncode == 0, process.stderr
        report = json.loads(process.stdout)
        assert (report["steps"], report["threads"]) == ([25, 25], ["MainThread"])
        assert "a straggler, rank 1." in report["summary"] and "in dawdle" in report["summary"]


def test_ranks_share_with_those_that_record_and_leave_nothing_behind():
    def program():
        rank, store, seen = dist.get_rank(), dist.group.WORLD.get_group_store(), []
        exchange.PATIENCE = 600  # So that a wait for a rank that isn't recording is a hang.
        with record() if rank == 0 else nullcontext() as timeline:
            add_up()
        seen += [ranks_of(timeline)] if timeline else []
        for _ in range(2):
            with record() as timeline:
                add_up()
            seen.append(ranks_of(timeline))
        with record() if rank else nullcontext() as timeline:
            add_up()
        seen += [ranks_of(timeline)] if timeline else []
        dist.barrier()
        return seen, [key for key in store.list_keys() if "record" in key], hooks.call_log

    all_ = [0, 1, 2]
    assert launch(program, world_size=3, explain=False, timeout=60) == [
        ([[0], all_, all_], [], None),
        *[([all_, all_, [1, 2]], [], None)] * 2,
    ]


def test_a_peer_that_fails_or_stays_in_its_block_is_reported_missing():
    def program():
        rank = dist.get_rank()
        exchange.PATIENCE = 600
        with pytest.raises(ZeroDivisionError), record() as failed:
            add_up()
            raise ZeroDivisionError
        with pytest.raises(ZeroDivisionError):
            with record() as survived:
                add_up()
                1 / (1 - rank)
            raise ZeroDivisionError
        exchange.PATIENCE = 0.2
        with record() as impatient:
            add_up()
            if rank == 1:
                dist.barrier()
        if rank == 0:
            dist.barrier()
        return list(map(ranks_of, [failed, survived, impatient])), impatient.summary()

    (first, summary), (second, _) = launch(program, explain=False, timeout=60)
    assert (first, second) == ([[0]] * 3, [[1]] * 3)
    assert "Missing: no report came from rank 1." in summary


def test_a_log_that_is_installed_already_is_used_and_left_as_it_was():
    def program():
        call_log = hooks.call_log
        recorded = call_log.recorded = deque(maxlen=2)
        dist.barrier()
        with record() as outer:
            add_up()
            with record() as inner, span("inner"):
                add_up()
                add_up()
        kept = hooks.call_log is call_log and call_log.recorded is recorded
        return kept, [op.name for op in recorded], ranks_of(outer), ranks_of(inner), outer.spans()

    for kept, latest, outer, inner, spans in launch(program):
        assert kept and latest == ["all_reduce"] * 2
        assert (outer, inner, len(spans)) == ([0, 0, 0, 1, 1, 1], [0, 0, 1, 1], 2)


def test_a_long_recording_travels_in_pieces():
    def program():
        exchange._PIECE_BYTES, posted = 1000, []
        post = exchange.StoreChannel.post
        exchange.StoreChannel.post = lambda *args: (posted.append(repr(args[2:])), post(*args))
        with record() as timeline:
            for _ in range(100):
                add_up()
        return ranks_of(timeline), max(text.count("all_reduce") for text in posted)

    for ranks, most_at_once in launch(program):
        assert ranks == [0] * 100 + [1] * 100 and most_at_once < 10


def test_a_block_that_launches_leaves_out_the_callers_own_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with record() as timeline:
            dist.barrier()
            launch(add_up)
            dist.barrier()
    finally:
        dist.destroy_process_group()
    assert [event.name for event in timeline.collectives()] == ["all_reduce"] * 2
    assert hooks.call_log is None
