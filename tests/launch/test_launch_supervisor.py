"""Ranks that serve one call after another."""

import os
import sys
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from everyrank import DeadlockError, RankError, record
from everyrank._launch import client
from everyrank._launch.shipping import Call
from everyrank._launch.supervisor import Supervisor

LIMIT = timedelta(seconds=60)


def call(session, fn, *args):
    return session.call(Call(fn, args), LIMIT)


def test_ranks_keep_their_state_and_their_group_between_calls(start_method, capsys):
    def add(amount):
        kept = vars(sys).setdefault("kept", torch.zeros(()))
        dist.all_reduce(kept.add_(amount))
        print("added", amount)
        return os.getpid(), kept.item()

    with Supervisor(2) as session:
        pids, sums = zip(*call(session, add, 1), strict=True)
        assert sums == (2, 2) and capsys.readouterr().out == "added 1\n" * 2
        assert call(session, add, 3) == [(pid, 10) for pid in pids]
        assert capsys.readouterr().out == "added 3\n" * 2
        assert not list(session.folder.rglob("*.result"))
    assert not any(map(psutil.pid_exists, pids)) and not session.folder.exists()


def test_each_call_is_recorded_apart():
    with Supervisor(2, explain=False) as session:
        call(session, dist.barrier)
        for _ in range(2):
            with record() as timeline:
                call(session, dist.all_reduce, torch.ones(1))
            assert [event.name for event in timeline.collectives()] == ["all_reduce"] * 2


@pytest.mark.parametrize(
    ("program", "error", "text"),
    [
        (lambda: 1 / dist.get_rank(), RankError, "Rank 0 of 2 raised ZeroDivisionError"),
        (lambda: dist.get_rank() and os._exit(3), RankError, "Rank 1 of 2 exited with code 3"),
        (lambda: dist.get_rank() and dist.barrier(), DeadlockError, "collective 2 on the default"),
        (lambda: dist.recv(torch.ones(1), 1 - dist.get_rank()), DeadlockError, "receives first"),
    ],
)
def test_a_later_call_that_fails_is_explained_and_ends_the_session(program, error, text):
    with Supervisor(2) as session:
        call(session, dist.barrier)
        with pytest.raises(error, match=text):
            call(session, program)
        assert psutil.Process(client.connect().process.pid).children() == []
        with pytest.raises(RuntimeError, match="have ended"):
            call(session, int)


def test_a_call_that_cannot_be_sent_leaves_the_session_alive():
    with Supervisor(1) as session:
        first = call(session, os.getpid)
        with pytest.raises(Exception, match="argument 1, a generator"):
            call(session, print, (x for x in "ab"))
        assert call(session, os.getpid) == first
