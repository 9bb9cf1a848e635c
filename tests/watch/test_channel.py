"""Records mean the same in a folder and in a store, and the judge needs nothing but them."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from everyrank import launch
from everyrank._base.channel import FolderChannel, StoreChannel, wait_until
from everyrank._guard.monitor import Monitor
from everyrank._guard.outside import OutsideGuard
from everyrank._guard.packing import gather_states, pack
from everyrank._trace import hooks
from everyrank._trace.call_log import CallLog
from everyrank._trace.records import Op, Series, Site, State, Terms
from everyrank._trace.sites import THREAD_NAME


@pytest.fixture(params=["folder", "store"])
def channel(request, tmp_path):
    return FolderChannel(tmp_path) if request.param == "folder" else StoreChannel(dist.HashStore())


def receiving(rank, **fields):
    """One of two ranks that each wait for a message from the other."""
    series = Series("message", "0", (1 - rank, rank))
    site = Site("caf\udce9.py", 7, "recv", text="dist.recv(x)")
    op = Op("recv", series, Terms("message", (("float32", (2,)),)), (0, 1), site, peer=1 - rank)
    return State([(series, 1)], set(), waits=[op], history=[op], **fields)


def test_a_record_arrives_as_it_was_posted(channel):
    channel.post("1.state", pack(receiving(0)))
    channel.post("1.state", pack(state := receiving(1, blocked_for=2.5)))
    assert gather_states(channel, range(3)) == {1: state}
    assert channel.has_all("state", [1]) and not channel.has_all("state", [0, 1])


def test_one_of_many_takes_a_record(channel):
    channel.post("wanted")
    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(channel.take, ["wanted"] * 8)) == 1


def test_a_record_gets_past_a_reader_that_locks_it_as_on_windows(tmp_path, monkeypatch):
    refusals, replace = [PermissionError()] * 3, Path.replace

    def locked(path, target):
        if refusals:
            raise refusals.pop()
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", locked)
    FolderChannel(tmp_path).post("question", 2)
    assert FolderChannel(tmp_path).read("question", int) == 2


def test_the_first_to_settle_a_key_decides_it():
    channel = StoreChannel(dist.HashStore())
    for rank in (3, 1):
        channel.settle("first", rank)
    assert channel.read("first", int) == 3


@pytest.mark.parametrize(("answering", "accused"), [((0, 1), True), ((0,), False)])
def test_an_old_report_convicts_nobody(channel, answering, accused):
    guard = OutsideGuard(channel, 2, explain=True, timeout=None)
    for rank in range(2):
        channel.post(f"{rank}.state", pack(receiving(rank, blocked_for=600)))
    assert guard.verdict(ended=True) is None
    for rank in answering:
        answer = receiving(rank, blocked_for=600, answers=channel.read("question", int))
        channel.post(f"{rank}.state", pack(answer))
    assert (guard.verdict(ended=True) is not None) == accused


def test_ranks_that_were_blocked_one_after_the_other_are_asked_again(channel):
    guard = OutsideGuard(channel, 2, explain=True, timeout=None)
    for rank in range(2):
        channel.post(f"{rank}.state", pack(receiving(rank, blocked_for=0.4)))
    guard.verdict(ended=True)
    time.sleep(0.5)
    for rank in range(2):
        channel.post(f"{rank}.state", pack(receiving(rank, blocked_for=0.4, answers=1)))
    assert guard.verdict(ended=True) is None and channel.read("question", int) == 2


def test_a_rank_can_guard_its_own_job_through_a_store():
    def program():
        rank, verdicts = dist.get_rank(), []
        channel = StoreChannel(dist.PrefixStore("watch", dist.group.WORLD.get_group_store()))
        hooks.install(call_log := CallLog(rank, 2))
        Monitor(call_log, channel)

        def follow():
            guard = OutsideGuard(channel, 2, explain=True, timeout=None)
            wait_until(lambda: verdicts.append(guard.verdict(False)) or verdicts[-1])
            hooks.remove()
            channel.post("judged")

        def rescue():
            wait_until(lambda: channel.has("judged"))
            dist.send(torch.ones(1), 1 - rank)

        for target in (rescue, follow)[: 2 - rank]:
            threading.Thread(target=target, name=THREAD_NAME).start()
        dist.recv(torch.ones(1), 1 - rank)  # the reader's line
        return str(verdicts[-1]) if verdicts else ""

    text = launch(program, device="cpu", explain=False, timeout=60)[0]
    assert "each rank receives first" in text and "# the reader's line" in text


def test_files_alone_are_judged_without_torch(tmp_path):
    for rank in range(2):
        FolderChannel(tmp_path).post(f"{rank}.state", pack(receiving(rank, blocked_for=1)))
    code = """
import pathlib, sys
from everyrank._base import channel
from everyrank import _hangs as judge
from everyrank._guard import packing
states = packing.gather_states(channel.FolderChannel(pathlib.Path()), range(2))
print(ascii(judge.explain_fault(judge.find_fault(states), states, 2).text), "torch" in sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert r"caf\udce9.py, line 7: dist.recv(x)" in done.stdout, done.stderr
    assert "each rank receives first" in done.stdout and done.stdout.endswith(" False\n")
