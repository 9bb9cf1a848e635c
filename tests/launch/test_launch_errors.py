"""Ranks that fail, and calls that can't start."""

import ctypes
import functools
import math
import os
import pickle
import signal
import sys
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from everyrank import RankError, launch
from everyrank._launch import limits, supervisor


def failure(fn, *args, **options):
    with pytest.raises(RankError) as caught:
        launch(fn, *args, timeout=60, **options)
    return caught.value


def test_an_exception_shows_the_readers_lines_and_stops_the_others(start_method, tmp_path, capsys):
    class BadBatch(Exception):
        pass

    def load():
        raise BadBatch("row 7")

    def train():
        (tmp_path / str(os.getpid())).touch()
        dist.barrier()
        if dist.get_rank() == 1:
            print("last words", end="")
            load()
        time.sleep(600)

    error = failure(train)
    lines = [line.strip() for line in str(error).splitlines()]
    assert error.rank == 1 and isinstance(error.__cause__, BadBatch)
    assert lines[0].startswith("Rank 1 of 2 raised") and lines[0].endswith("BadBatch: row 7")
    assert "load()" in lines and 'raise BadBatch("row 7")' in lines
    assert {line.split('"')[1] for line in lines if line.startswith("File")} == {__file__}
    assert capsys.readouterr().out == "last words"
    assert [psutil.pid_exists(int(pid)) for pid in os.listdir(tmp_path)] == [False, False]


def test_the_cause_is_blamed_although_its_peer_fails_first(start_method):
    def train():
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1))
        try:
            raise KeyError("the cause")
        finally:
            dist.destroy_process_group()
            time.sleep(0.3)

    error = failure(train)
    assert error.rank == 1 and isinstance(error.__cause__, KeyError)


@pytest.mark.parametrize(
    ("end", "text"),
    [
        (lambda: sys.exit(0), "called sys.exit(0)"),
        (lambda: os._exit(0), "exited with code 0"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "ran out of memory"),
        (lambda: ctypes.string_at(0), "in string_at"),
    ],
    ids=["sys.exit", "os._exit", "killed", "segfault"],
)
def test_a_rank_that_ends_is_blamed_and_not_the_peer_that_it_cuts_off(start_method, end, text):
    def train():
        dist.barrier()
        if dist.get_rank() == 1:
            end()
        try:
            dist.all_reduce(torch.ones(1))
        except RuntimeError as error:  # As training frameworks do.
            raise ValueError("the step failed") from error

    error = failure(train)
    assert error.rank == 1 and text in str(error) and "by peer" not in str(error)


def test_a_closed_connection_with_no_other_failure_is_explained():
    def train():
        dist.barrier()
        if dist.get_rank() == 0:
            dist.recv(torch.ones(1), 1)
        dist.destroy_process_group()

    assert "another rank left the group" in str(failure(train, explain=False))


@pytest.mark.parametrize(
    ("end", "text"),
    [
        (lambda: os._exit(3), "exited with code 3"),
        (lambda: os.abort(), "killed by SIGABRT"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), "killed by SIGTERM"),
        (lambda: dist.init_process_group("gloo"), "drop that call"),
        (lambda: input(), "EOFError"),
        (lambda: {"log": threading.Lock()}, "the result['log'], a lock"),
    ],
)
def test_other_ways_to_fail(end, text):
    error = failure(lambda: end() if dist.get_rank() == 1 else dist.barrier())
    assert error.rank == 1 and text in str(error)


def test_returning_a_ddp_wrapper_says_what_to_return():
    error = failure(lambda: DistributedDataParallel(torch.nn.Linear(1, 1)))
    assert "return its .module" in str(error)


def test_an_exception_that_cannot_travel_still_gives_its_traceback():
    def train():
        raise ValueError("kept", threading.Lock())

    error = failure(train, world_size=1)
    assert error.__cause__ is None and "raised ValueError: ('kept'" in str(error)


def test_rank_error_can_be_pickled():
    copy = pickle.loads(pickle.dumps(RankError("text", 3, "KeyError", "why")))
    assert (type(copy), str(copy), copy.rank) == (RankError, "text", 3)
    assert (copy.raised, copy.reason) == ("KeyError", "why")


def test_a_failure_has_fields_even_if_its_exception_cannot_travel():
    def train():
        error = ValueError("no file \udcff")
        error.lock = threading.Lock()
        raise error

    error = failure(train, world_size=1)
    assert (error.__cause__, error.raised, error.reason) == (None, "ValueError", "no file \udcff")
    assert failure(os._exit, 3, world_size=1).raised is None


def test_of_two_unrelated_failures_the_earlier_is_blamed(monkeypatch):
    def train():
        dist.barrier()
        time.sleep(0.2 * (1 - dist.get_rank()))
        raise KeyError(dist.get_rank())

    launch(int)
    look = supervisor.Supervisor._failures
    monkeypatch.setattr(supervisor.Supervisor, "_failures", lambda *a: time.sleep(1) or look(*a))
    assert failure(train).rank == 1


@pytest.mark.parametrize("timeout", [0.2, timedelta(seconds=0.2)])
def test_timeout(start_method, timeout, at_work):
    with pytest.raises(TimeoutError, match=r"timeout of 0\.2 s"):
        launch(time.sleep, 600, timeout=timeout)
    assert at_work() == 0


@pytest.mark.parametrize(
    ("args", "options", "kind", "text"),
    [
        ([None], {}, TypeError, r"not launch\(train\(x\)\)"),
        ([lambda rank: 0], {}, TypeError, "passes no rank"),
        ([lambda: 0, 4], {}, TypeError, "world_size=4"),
        *(([int], {"world_size": n}, TypeError, "whole number") for n in (2.0, "2", True, None)),
        *(([int], {"world_size": n}, ValueError, "at least 1") for n in (0, -1)),
        ([int], {"world_size": 129}, ValueError, "limit of 128"),
        *(([int], {"timeout": t}, TypeError, "seconds") for t in ("5", True)),
        *(
            ([int], {"timeout": t}, ValueError, "positive and finite")
            for t in (0, -1, math.inf, math.nan, timedelta(0))
        ),
        ([int], {"timeout": 1e30}, ValueError, "pass None"),
        ([int], {"device": "gpu"}, ValueError, "not a device type"),
        ([int], {"device": "cuda:1"}, RuntimeError, "'cuda:1' was asked for"),
    ],
)
def test_bad_arguments_start_nothing(args, options, kind, text, monkeypatch):
    monkeypatch.setattr(supervisor, "connect", lambda: pytest.fail("a server was asked for"))
    with pytest.raises(kind, match=text):
        launch(*args, **options)


def test_a_bad_start_method(monkeypatch):
    monkeypatch.setenv("EVERYRANK_START_METHOD", "thread")
    with pytest.raises(ValueError, match=r"EVERYRANK_START_METHOD=thread.*spawn"):
        launch(int)


def test_too_little_memory(monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 10**9)
    with pytest.raises(ValueError, match=r"1\.0 GB is free. That is room for \d+ ranks"):
        launch(int, world_size=100)


def test_a_containers_memory_limit_counts(tmp_path):
    (tmp_path / "memory.stat").write_text("anon 400\nfile 500\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert limits.available_memory(tmp_path) == 600
    (tmp_path / "memory.max").write_text("max\n")
    assert limits.available_memory(tmp_path) > 1000


def test_what_cannot_be_sent_is_named():
    state = {"lock": threading.Lock()}

    def train():
        return state, assigned_later

    with pytest.raises(pickle.PicklingError, match=r"train\(\)'s variable state\['lock'\], a lock"):
        launch(train)
    with pytest.raises(pickle.PicklingError, match=r"argument 2\[0\], a generator"):
        launch(print, 1, [(x for x in "ab")])
    assigned_later = None


def test_what_cannot_be_sent_is_found_inside_other_callables():
    class Trainer:
        def __init__(self):
            self.lock = threading.Lock()

        def fit(self):
            pass

    lock = threading.Lock()
    for fn, name in [
        (Trainer().fit, "the function's self.lock"),
        (functools.partial(print, lock), "the function.args[0]"),
        (functools.partial(print, file=lock), "the function.keywords['file']"),
        (lambda a=1, guard=lock: None, "<lambda>()'s variable guard"),
        (lambda *, guard=lock: None, "<lambda>()'s variable guard"),
    ]:
        with pytest.raises(pickle.PicklingError) as caught:
            launch(fn)
        assert f"{name}, a lock" in str(caught.value)


def test_what_can_be_sent_but_not_rebuilt_is_named():
    class Fragile:
        def __reduce__(self):
            return int, ("not a number",)

    with pytest.raises(pickle.UnpicklingError, match=r"rank 1's result.*not a number"):
        launch(lambda: dist.get_rank() and Fragile())
    assert "rebuild the function and its arguments" in str(failure(print, Fragile()))


def test_each_ranks_copy_of_the_arguments_counts_against_memory(start_method, monkeypatch):
    room = 2 * (limits._FORKED_RANK_BYTES if start_method == "fork" else limits._FRESH_RANK_BYTES)
    monkeypatch.setattr(limits, "available_memory", lambda: room + 10**6)
    with pytest.raises(ValueError, match="room for 1 rank"):
        launch(len, bytes(10**6))
