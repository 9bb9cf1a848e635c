"""`Session`: what its ranks keep, and what they lose."""

import gc
import os
import pickle
import signal
import threading
import time
from dataclasses import dataclass

import psutil
import pytest
import torch
import torch.distributed as dist

from everyrank import DeadlockError, RankError, Session, record

SETUP = "import os, time, torch, torch.distributed as dist; rank = dist.get_rank(); x = 10 + rank"
SUM = "total = torch.ones(1); dist.all_reduce(total); total.item()"


@pytest.fixture
def ranks():
    with Session(2) as session:
        session.run(SETUP)
        yield session


def test_a_sharded_model_is_built_in_one_call_and_trained_in_the_next(start_method, ranks):
    ranks["width"] = 6
    ranks.run(
        "from torch.distributed.fsdp import fully_shard\n"
        "torch.manual_seed(0)\n"
        "model = fully_shard(torch.nn.Linear(3, width))"
    )
    assert ranks.run("model.weight.to_local().shape") == [(3, 3), (3, 3)]
    with record() as timeline:
        ranks.run("model(torch.full((1, 3), float(rank))).sum().backward()")
    assert [each.name for each in timeline.collectives(rank=0)] == ["all_gather", "reduce_scatter"]
    for gradient in ranks.run("model.weight.grad.full_tensor()"):
        assert torch.equal(gradient, torch.full((6, 3), 0.5))


def test_functions_and_classes_cross_in_both_directions(ranks):
    @dataclass
    class Point:
        x: int

    ranks["Point"] = Point
    assert ranks.run(lambda n: n * dist.get_rank(), 7) == [0, 7]
    assert ranks.run("Point(x)") == [Point(10), Point(11)]
    ranks.run("class Own:\n    def twice(self): return 2 * self.n\nown = Own(); own.n = x")
    assert [own.twice() for own in ranks["own"]] == [20, 22]
    assert ranks.run("both = [0, 0]; dist.all_gather_object(both, own); both[1].n") == [11, 11]


def test_some_ranks_only(ranks):
    assert ranks.run("x += 100; x", on=1) == [111]
    assert ranks.run("x", on=[1, 0]) == [111, 10]
    with pytest.raises(RankError, match=r"(?s)all_reduce needs rank 1 too.*are kept"):
        ranks.run(SUM, on=0)
    assert ranks.run(SUM) == [2, 2]
    for bad in (2, -1, [], "0", True):
        with pytest.raises(ValueError, match="from 0 to 1"):
            ranks.run("x", on=bad)


@pytest.mark.parametrize(
    ("code", "error", "text"),
    [
        ("x +", SyntaxError, "invalid syntax"),
        ("y", RankError, "NameError"),
        ("dist.barrier(); 1 / rank", RankError, "Rank 0 of 2 raised ZeroDivisionError"),
        ("time.sleep(0.3 * rank); 1 / rank", RankError, "are kept"),
        ("dist.broadcast(torch.ones(1), 5)", RankError, "are kept"),
        ("raise SystemExit", RankError, "are kept"),
        ("(n for n in 'ab')", RankError, "a generator"),
    ],
)
def test_an_error_outside_a_collective_loses_nothing(ranks, code, error, text):
    with pytest.raises(error, match=text):
        ranks.run(code)
    assert ranks["x"] == [10, 11] and ranks.run(SUM) == [2, 2]


def test_what_cannot_be_sent_is_named(ranks):
    with pytest.raises(pickle.PicklingError, match="lock, a lock"):
        ranks["lock"] = threading.Lock()
    assert ranks["x"] == [10, 11]


@pytest.mark.parametrize(
    ("code", "error", "text"),
    [
        ("if rank == 0: dist.barrier()", DeadlockError, "if rank == 0: dist.barrier()"),
        ("dist.all_reduce(torch.ones(1 + rank))", DeadlockError, "all_reduce"),
        ("1 / rank; dist.barrier()", RankError, "ZeroDivisionError"),
        ("rank and os._exit(3)", RankError, "exited with code 3"),
        ("time.sleep(60)", TimeoutError, "time.sleep(60)"),
    ],
)
def test_a_loss_is_explained_and_the_next_call_works(ranks, capsys, code, error, text):
    pids = ranks.run("os.getpid()")
    with pytest.raises(error) as raised:
        ranks.run(code, timeout=1 if error is TimeoutError else 60)
    assert text in str(raised.value) and "their variables are lost" in str(raised.value)
    assert not any(map(psutil.pid_exists, pids))
    assert ranks.run("'x' in globals()") == [False, False]
    assert "starting 2 new ranks" in capsys.readouterr().err


def test_a_rank_that_died_between_calls_is_reported(ranks):
    os.kill(ranks.run("os.getpid()")[1], signal.SIGKILL)
    with pytest.raises(RankError, match=r"(?s)Rank 1 of 2 was killed.*are lost"):
        ranks.run("x")


@pytest.mark.parametrize(
    ("loop", "kept"),
    [
        ("time.sleep(60)", True),
        ("while True: dist.all_reduce(torch.ones(1)); time.sleep(0.01 * rank)", True),
        ("while True: model(torch.ones(2)).sum().backward()", True),
        ("while rank: pass\ndist.barrier()", False),
    ],
)
def test_an_interrupt_says_where_the_ranks_were_and_what_is_left(ranks, capsys, loop, kept):
    ranks.run("model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))")
    with pytest.raises(KeyboardInterrupt):
        ranks.run(f"dist.barrier(); rank or os.kill({os.getpid()}, 2)\n{loop}")
    said = capsys.readouterr().err
    assert loop.splitlines()[0] in said and ("are kept" if kept else "are lost") in said
    assert ranks.run("'x' in globals()") == [kept, kept]
    ranks.run(SETUP)
    assert ranks.run(SUM) == [2, 2]


def test_restart_close_and_forget(ranks, survivors):
    def processes(session):
        return [psutil.Process(pid) for pid in session.run("import os; os.getpid()")]

    old = processes(ranks)
    ranks.restart()
    assert ranks.run("'x' in globals()") == [False, False] and not survivors(old)
    old = processes(ranks)
    ranks.close()
    with pytest.raises(RuntimeError, match="closed"):
        ranks.run("1")
    old += processes(Session(1))
    gc.collect()
    assert not survivors(old)


def test_idle_ranks_are_not_accused_and_leave_no_files_behind(ranks):
    time.sleep(1.5)
    for _ in range(20):
        with pytest.raises(RankError):
            ranks.run("y")
        assert ranks.run(SUM) == [2, 2]
    assert [each for each in ranks._ranks.folder.iterdir() if each.is_dir()] == []


def test_a_session_is_refused_under_a_launcher(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")
    with pytest.raises(RuntimeError, match="plain python"):
        Session(2)
