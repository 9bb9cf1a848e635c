"""Ctrl-C, and a server that ends. Kernels and killed callers are in ``test_launch_callers``."""

import ctypes
import os
import shutil
import signal
import threading
import time

import psutil
import pytest
import torch.distributed as dist

from everyrank import launch
from everyrank._launch import client


def test_ctrl_c_keeps_the_output_and_the_server(start_method, total, at_work, capsys):
    def train(caller):
        print("so far")
        dist.barrier()
        if dist.get_rank() == 0:
            os.kill(caller, signal.SIGINT)
        time.sleep(600)

    server = client.connect()
    with pytest.raises(KeyboardInterrupt):
        launch(train, os.getpid(), timeout=120)
    assert capsys.readouterr().out == "so far\n" * 2
    assert at_work() == 0
    assert not list(server.root.glob("job-*"))
    assert launch(total) == [3, 3] and client.connect() is server


def test_ctrl_c_does_not_wait_for_a_server_that_is_not_ready(total):
    """Pausing the server stands for its import of torch, which takes seconds."""
    server = client.connect()
    process = psutil.Process(server.process.pid)
    interrupt = threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT])
    rescue = threading.Timer(10, process.resume)
    process.suspend()
    try:
        rescue.start()
        with pytest.raises(KeyboardInterrupt):
            interrupt.start()
            launch(time.sleep, 600)
        assert process.status() == psutil.STATUS_STOPPED
    finally:
        rescue.cancel()
        process.resume()
    assert launch(total) == [3, 3] and client.connect() is server
    assert process.children() == [] and not list(server.root.glob("job-*"))


def test_the_server_outlives_a_job_that_a_second_ctrl_c_abandoned(total):
    """The caller then removes the job's folder without waiting for the ranks to end."""
    server = client.connect()
    for _ in range(3):
        with server.job_folder() as folder:
            (folder / "wanted").touch()
            server.send(start=str(folder), world_size=4, reuse=False)
            while server.is_alive() and not (folder / "0.pid").exists():
                time.sleep(0.001)
            folder.rename(moved := server.root / "moved")
        time.sleep(0.1)
        server.send(stop=str(folder), keep=False)
        assert launch(total) == [3, 3] and client.connect() is server
        moved.rename(folder)
        shutil.rmtree(folder)
    assert psutil.Process(server.process.pid).children() == []


@pytest.mark.parametrize("name", ["SIGKILL", pytest.param("SIGTERM", marks=pytest.mark.slow)])
def test_a_killed_server_takes_its_ranks_and_is_replaced(
    start_method, name, total, tmp_path, survivors
):
    def train(server):
        (tmp_path / str(os.getpid())).touch()
        dist.barrier()
        if dist.get_rank() == 0:
            os.kill(server, signal.Signals[name])
        ctypes.PyDLL(None).sleep(600)  # Holds the interpreter lock, so the rank can't end itself.

    server = client.connect().process.pid
    with pytest.raises(RuntimeError, match=r"launch server ended.*Launch again"):
        launch(train, server, timeout=120)
    pids = set(map(int, os.listdir(tmp_path)))
    assert len(pids) == 2
    assert survivors([each for each in psutil.process_iter() if each.pid in pids]) == []
    assert launch(total) == [3, 3] and client.connect().process.pid != server
