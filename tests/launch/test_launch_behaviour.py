"""What goes into a launch and what comes out.

Launched functions are nested, so that they travel by value as a notebook's do.
"""

import atexit
import functools
import json
import os
import random
import socket
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from everyrank import current_device, init_distributed, launch
from everyrank._launch import client
from everyrank._launch import server as serving
from everyrank._launch.output import relay
from everyrank._launch.processes import use_large_pages


def test_a_whole_job(start_method, tmp_path, monkeypatch, capsys):
    class Point:
        def __init__(self, x):
            self.x = x

    model, notes = torch.nn.Linear(3, 1), []
    inputs = torch.arange(12.0).view(4, 3)
    model(inputs).mean().backward()  # Forking the caller would break from here on.
    before = model.weight.detach().clone()
    expected = before - 0.1 * model.weight.grad
    model.zero_grad()
    monkeypatch.setattr(relay, "HOLD_SECONDS", 600)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_BY_THE_CALLER", "yes")

    def work(model, point):
        rank = dist.get_rank()
        draws = random.random(), np.random.rand(), torch.rand(1).item()
        notes.append(rank)
        if rank == 0:
            dist.barrier()  # Rank 1 has printed by now.
        print(f"out {rank} é")
        os.write(1, f"raw {rank}\n".encode())
        print(f"err {rank}", file=sys.stderr)
        if rank == 1:
            dist.barrier()
        ddp = DistributedDataParallel(model)
        ddp(inputs[rank::2]).mean().backward()
        torch.optim.SGD(ddp.parameters(), lr=0.1).step()
        atexit.register(Path(f"exit{rank}").touch)
        threading.Timer(0.1, Path(f"thread{rank}").touch).start()
        return {
            "place": (rank, dist.get_world_size(), current_device(), init_distributed()),
            "environ": [os.environ[k] for k in ("RANK", "LOCAL_RANK", "SET_BY_THE_CALLER")],
            "model": model,
            "point": Point(point.x + rank),
            "draws": draws,
            "preloaded": "everyrank._launch.server" in sys.modules,
        }

    results = launch(work, model, Point(10))

    cpu = torch.device("cpu")
    for rank, result in enumerate(results):
        assert result["place"] == (rank, 2, cpu, cpu)
        assert result["environ"] == [str(rank), str(rank), "yes"]
        torch.testing.assert_close(result["model"].weight.detach(), expected)
        assert isinstance(result["point"], Point) and result["point"].x == 10 + rank
        assert result["preloaded"] == (start_method == "fork")
    assert all(a != b for a, b in zip(results[0]["draws"], results[1]["draws"], strict=True))
    assert torch.equal(model.weight, before) and notes == []
    assert sorted(os.listdir()) == ["exit0", "exit1", "thread0", "thread1"]
    assert capsys.readouterr() == ("out 0 é\nraw 0\nout 1 é\nraw 1\n", "err 0\nerr 1\n")


@pytest.mark.parametrize("world_size", [1, 3, np.int64(4)])
def test_world_sizes(total, world_size):
    assert launch(total, world_size=world_size) == [sum(range(world_size + 1))] * world_size


@pytest.mark.parametrize("speaker", [0, 1])
def test_prints_arrive_while_the_job_runs(speaker, tmp_path, monkeypatch):
    heard = tmp_path / "heard"

    class Listener:
        def write(self, text):
            heard.write_text(text)

        def flush(self):
            pass

    def work():
        if dist.get_rank() == speaker:
            print("progress")
        while not heard.exists():
            time.sleep(0.01)

    monkeypatch.setattr(relay, "HOLD_SECONDS", 0.1)
    monkeypatch.setattr(sys, "stdout", Listener())
    launch(work, timeout=60)
    assert heard.read_text().startswith("progress")


def test_unfinished_lines_and_bad_bytes_stay_apart(capsys):
    launch(lambda: os.write(1, b"%d\xff" % dist.get_rank()))
    assert capsys.readouterr().out == "0\ufffd\n1\ufffd"


def test_views_still_share_storage():
    def bump(whole, part):
        part += 1
        return whole, part

    whole = torch.zeros(4)
    whole, part = launch(bump, whole, whole[2:])[1]
    part += 1
    assert whole.tolist() == [0, 0, 2, 2]


def test_other_callables():
    class Doubler:
        def __call__(self, x):
            return 2 * x

    assert launch(functools.partial(pow, 2), 3) == launch(Doubler(), 4) == [8, 8]
    assert launch(max, 1, 2) == [2, 2]


def test_a_wrapper_does_not_replace_the_function_that_it_is_named_after():
    @functools.wraps(json.dumps)
    def wrapper(value):
        return "wrapped"

    assert launch(lambda: (wrapper(1), json.dumps(1)), world_size=1) == [("wrapped", "1")]


def test_ranks_are_fresh_and_the_server_is_kept():
    def mark():
        marked = hasattr(torch, "marked")
        torch.marked = True
        return marked, os.getpid()

    server = client.connect()
    marked, pids = zip(*launch(mark), *launch(mark), strict=True)
    assert not any(marked) and len(set(pids)) == 4
    assert not any(map(psutil.pid_exists, pids))
    assert client.connect() is server and not list(server.root.glob("job-*"))


def test_ranks_follow_the_callers_import_path_and_warning_filters(tmp_path, monkeypatch):
    (tmp_path / "added_later.py").write_text("value = 7")
    monkeypatch.syspath_prepend(tmp_path)

    def work():
        try:
            warnings.warn("careful", stacklevel=1)
        except UserWarning:
            return __import__("added_later").value

    with warnings.catch_warnings(action="error", category=UserWarning):
        assert launch(work) == [7, 7]


def test_a_new_module_is_found_although_its_folders_time_is_the_same(
    start_method, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(client, "_client", None)  # The server must have looked in the folder.
    launch(int, world_size=1)
    before = tmp_path.stat()
    (tmp_path / "just_written.py").write_text("value = 7")
    os.utime(tmp_path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert launch(lambda: __import__("just_written").value, world_size=1) == [7]


@pytest.mark.skipif(sys.platform != "linux", reason="only a server that forks does this")
def test_a_server_takes_large_pages_in_its_first_pause_only(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(serving, "use_large_pages", lambda: calls.append(use_large_pages()))
    for fork in (False, True):
        resting = serving.Server(tmp_path, fork)
        resting.rest(), resting.rest()
        assert (len(calls), resting.rest_after) == (fork, serving.IDLE_SECONDS)


def test_two_jobs_at_once(total, tmp_path):
    def meet(mine, theirs):
        (tmp_path / mine).touch()
        while not (tmp_path / theirs).exists():
            time.sleep(0.01)
        return total()

    with ThreadPoolExecutor() as pool:
        first = pool.submit(launch, meet, "a", "b", timeout=60)
        second = pool.submit(launch, meet, "b", "a", world_size=3, timeout=60)
    assert (first.result(), second.result()) == ([3, 3], [6, 6, 6])


def test_a_busy_master_port_is_ignored(total, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
        monkeypatch.setenv("MASTER_PORT", str(busy.getsockname()[1]))
        assert launch(total) == [3, 3]


def test_ranks_need_no_host_name_and_listen_on_loopback_only(start_method, monkeypatch):
    """Gloo resolves the host name only if given no interface, and only TCPStore needs libuv."""
    interface = os.environ["GLOO_SOCKET_IFNAME"]
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")

    def look():
        store = dist.group.WORLD.get_group_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        dist.barrier(dist.new_group())  # Each group listens on a port of its own.
        addresses = {each.laddr.ip for each in psutil.Process().net_connections()}
        return os.environ["GLOO_SOCKET_IFNAME"], type(store).__name__, addresses

    assert launch(look) == [(interface, "FileStore", {"127.0.0.1"})] * 2
    server = client.connect()
    assert psutil.Process(server.process.pid).net_connections("all") == []
    assert server.root.stat().st_mode & 0o077 == 0


def test_a_slurm_shell_starts_its_own_ranks(total, monkeypatch):
    for name, value in {"JOB_ID": "7", "NTASKS": "4", "PROCID": "0", "LOCALID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert launch(total) == [3, 3]


def test_a_caller_with_a_group_of_its_own_starts_ranks_and_keeps_it(total):
    init_distributed()
    try:
        assert (launch(total), total()) == ([3, 3], 1)
    finally:
        dist.destroy_process_group()


def test_a_rank_can_make_its_group_again_and_launch_within_it(total):
    def again():
        dist.barrier()
        dist.destroy_process_group()
        init_distributed()
        return launch(total)

    assert launch(again) == [[3, 3], [3, 3]]


def test_private_api_threading_shutdown_joins_threads_and_idle_pools():
    def work():
        pool, ended = ThreadPoolExecutor(), []
        pool.submit(int)
        threading.Timer(0.1, ended.append, ["timer"]).start()
        threading._shutdown()
        return ended, [thread.name for thread in threading.enumerate() if not thread.daemon]

    assert launch(work, world_size=1, timeout=60) == [(["timer"], ["MainThread"])]


def test_private_api_atexit_clear_and_run_exitfuncs():
    def work():
        ran = []
        atexit.register(ran.append, "cleared")
        atexit._clear()
        atexit.register(ran.append, "kept")
        atexit._run_exitfuncs()
        return ran

    assert launch(work, world_size=1) == [["kept"]]


def test_a_function_may_set_pytorchs_backend_flags():
    def set_flag():
        torch.backends.cudnn.benchmark = True
        return torch.backends.cudnn.benchmark

    assert launch(set_flag) == [True, True]


def test_a_class_inside_the_function_may_use_globals_in_its_body():
    cell = {"__name__": "__main__", "WIDTH": 7}
    exec("def f():\n    class C:\n        width = WIDTH\n    return C.width", cell)
    assert launch(cell["f"]) == [7, 7]
