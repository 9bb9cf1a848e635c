"""Ranks that were started together meet, off the network, or say whom they wait for."""

import gc
import os
import socket
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from everyrank import accelerator, init_distributed
from everyrank._tools.doctor.job import _connect
from everyrank.accelerator import Place


@pytest.fixture
def port(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        monkeypatch.setenv("MASTER_PORT", str(port := probe.getsockname()[1]))
    return port


@pytest.fixture
def without_libuv(monkeypatch):
    """PyTorch's Windows build refuses any TCPStore that asks for libuv, even a client."""
    original = dist.TCPStore.__init__

    def init(*args, use_libuv=True, **options):
        assert not use_libuv, "PyTorch was built without libuv support"
        original(*args, use_libuv=False, **options)

    monkeypatch.setattr(dist.TCPStore, "__init__", init)
    monkeypatch.setattr(sys, "platform", "win32")


def of_two(rank):
    return Place(rank, 2, rank, 2)


def meet():
    """Have two threads meet as ranks, and return the store of rank 0, which rank 1 wrote to."""
    with ThreadPoolExecutor(2) as pool:
        limit = timedelta(seconds=20)
        first, second = pool.map(lambda r: accelerator.meet(of_two(r), "cpu", limit), (0, 1))
    second.set("from", "rank 1")
    assert first.get("from") == b"rank 1"
    return first


def listening():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}


def test_workers_of_mp_spawn_are_told_what_to_set(python, port):
    method = "fork" if sys.platform == "linux" else "spawn"  # Spare two imports of torch.
    [run] = python(Path(__file__).parent / "programs/spawning.py", port, method)
    assert run.stderr.count("RANK and LOCAL_RANK to its number") == 2, run.stderr
    assert sorted(run.stdout.splitlines()) == ["rank 0: 3", "rank 1: 3"]


@pytest.mark.parametrize("who", ["helper", "doctor"])
def test_a_job_at_loopback_listens_only_there(who, port, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    store = meet() if who == "helper" else _connect(of_two(0), 30)
    assert store.add("alive", 1) == 1
    assert [address.ip for address in listening() if address.port == port] == ["127.0.0.1"]
    assert os.environ["GLOO_SOCKET_IFNAME"] == socket.if_indextoname(1)


def test_a_lone_rank_listens_on_loopback_unless_told_otherwise(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib0")
    init_distributed()
    assert os.environ["GLOO_SOCKET_IFNAME"] == socket.if_indextoname(1)
    assert os.environ["NCCL_SOCKET_IFNAME"] == "ib0"


def test_ranks_meet_at_a_port_that_the_script_chose_under_torchrun(port, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    meet()


def test_two_jobs_of_torchrun_at_one_port_stay_apart(port, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "first")
    first = meet()
    first.set("from", "the first job")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "second")
    meet()
    assert first.get("from") == b"the first job"


@pytest.mark.parametrize(
    ("rank", "words"),
    [(0, "waiting at {}. Rank(s) [1] are slow"), (1, "waiting at {}. Nobody is there")],
)
def test_a_rank_says_whom_it_waits_for(rank, words, port, monkeypatch, capsys):
    monkeypatch.setattr(accelerator, "PATIENCE_SECONDS", 0)
    words = words.format(f"127.0.0.1:{port}")
    with pytest.raises(dist.DistStoreError) as error:
        accelerator.meet(of_two(rank), "cpu", timedelta(seconds=1))
    assert words in str(error.value) and capsys.readouterr().err.count(words) == 1


def test_a_later_group_finds_nothing_of_an_earlier_one(port):
    meet().set("address", "closed by now")
    assert not meet().check(["address"])


def test_machines_that_choose_differently_all_fail(port):
    with ThreadPoolExecutor(3) as pool:
        kinds = enumerate(["cuda", "cpu", "cuda"])
        checks = [pool.submit(accelerator.meet, Place(r, 3, r, 3), kind) for r, kind in kinds]
    assert all("EVERYRANK_DEVICE=cpu" in str(check.exception()) for check in checks)
    assert "Rank 1 chose cpu, as only 1 of" in str(checks[1].exception())


def test_ranks_meet_on_windows(port, without_libuv):
    meet()


def test_one_rank_needs_no_hash_store_and_leaves_no_file(monkeypatch, tmp_path):
    monkeypatch.delattr(dist, "HashStore")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    init_distributed()
    dist.all_reduce(total := torch.tensor(3))
    dist.destroy_process_group()
    gc.collect()
    assert total == 3 and not list(tmp_path.iterdir())
