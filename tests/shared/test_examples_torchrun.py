"""The torchrun that lessons start listens on loopback alone, and needs no libuv."""

import json
import os
import socket

import pytest

from everyrank import examples

# Each rank lists where it and its agent listen, once the job's stores and its group are up.
LISTENERS = """
import json, os, sys, psutil, torch.distributed as dist
import beside_the_script

dist.init_process_group("gloo")
family = [psutil.Process(), psutil.Process().parent()]
found = [[c.laddr.ip for c in p.net_connections() if c.status == "LISTEN"] for p in family]
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
os.write(1, (json.dumps(found) + "\\n").encode())
dist.barrier()
dist.destroy_process_group()
sys.exit(attempt < int(sys.argv[1]))
"""
# PyTorch's Windows build refuses any TCPStore that asks for libuv, even a client.
WITHOUT_LIBUV = """
import torch.distributed as dist

original = dist.TCPStore.__init__

def init(*args, use_libuv=True, **options):
    assert not use_libuv, "PyTorch was built without libuv support"
    original(*args, use_libuv=False, **options)

dist.TCPStore.__init__ = init
"""


@pytest.fixture
def script(tmp_path, plain_environment):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/beside_the_script.py").touch()
    (tmp_path / "project/listeners.py").write_text(LISTENERS)
    return tmp_path / "project/listeners.py"


def listeners(output):
    """For each rank, how many sockets it and its agent listen on. All must be on loopback."""
    reports = [json.loads(line) for line in output.splitlines() if line.startswith("[[")]
    assert {ip for report in reports for process in report for ip in process} == {"127.0.0.1"}
    return [[len(process) for process in report] for report in reports]


def test_a_standalone_job(script):
    [[_, agent]] = listeners(examples.run(f"torchrun --standalone {script} 0"))
    assert agent >= 1


def test_a_job_whose_rank_0_serves_a_store_at_each_restart(script):
    command = f"torchrun --standalone --max-restarts 1 {script} 1"
    first, second = listeners(examples.run(f"TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 {command}"))
    assert first == second == [2, 1]  # Gloo and the ranks' store, then the agent's own.


def test_two_agents_without_libuv(script, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LIBUV)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("USE_LIBUV", "0")  # The default on Windows
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = f"torchrun --nnodes 2 --master-addr 127.0.0.1 --master-port {probe.getsockname()[1]}"
    outputs = examples.run_together(
        {
            tmp_path: f"{job} --node-rank 0 {script} 0",
            script.parent: f"{job} --node-rank 1 -m listeners 0",
        }
    )
    assert [listeners(output) for output in outputs] == [[[1, 1]], [[1, 0]]]
