"""A full disk and a deleted folder are named, and a local job stays off the network."""

import json
import os
import shlex
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from everyrank import accelerator, launch
from everyrank._cli import main
from everyrank._doctor.job import _connect

PROGRAM = Path(__file__).parent / "programs" / "on_a_full_disk.py"


@pytest.mark.skipif(sys.platform != "linux", reason="it mounts a small disk")
def test_a_full_disk_is_named_and_the_ranks_own_error_is_kept(tmp_path, child_environment):
    mount = f"mount -t tmpfs -o size=8m none {shlex.quote(str(tmp_path))}"
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*private, mount], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    done = subprocess.run(
        [*private, f"{mount} && exec {shlex.join([sys.executable, str(PROGRAM)])}"],
        env=child_environment | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert outcomes.pop("afterwards") == [0, 1]
    assert all(f"{tmp_path} is full" in said for said in outcomes.values()), outcomes
    assert outcomes["raise"].startswith("RankError: Rank 1 of 2 raised KeyError: 'its own error'")
    assert outcomes["die"].startswith("RankError: Rank 1 of 2 was killed by SIGKILL")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows won't delete a working directory")
def test_a_deleted_working_directory_is_named(tmp_path, monkeypatch, capsys):
    (gone := tmp_path / "gone").mkdir()
    monkeypatch.chdir(gone)
    gone.rmdir()
    with pytest.raises(FileNotFoundError, match="working directory has been deleted"):
        launch(dist.get_rank)
    assert main(["cifar"]) == 2
    assert "working directory has been deleted" in capsys.readouterr().err
    ended = subprocess.run([sys.executable, "-m", "everyrank.cifar"], capture_output=True)
    assert ended.returncode and b"working directory has been deleted" in ended.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere PyTorch's default stands")
@pytest.mark.parametrize("who", ["helper", "doctor"])
def test_a_job_at_loopback_listens_only_there(who, plain_environment, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    place = accelerator.Place(0, 2, 0, 2, "mpirun", "127.0.0.1", port)
    monkeypatch.setattr(accelerator, "stores", None)
    monkeypatch.setattr("os.environ", dict(os.environ))
    if who == "helper":
        with ThreadPoolExecutor() as pool:
            peer = pool.submit(dist.TCPStore, "127.0.0.1", port, 2)
            store = accelerator.fresh_store(place)
            peer.result()
    else:
        store = _connect(place, "127.0.0.1", port, 30)
    assert store.add("alive", 1) == 1
    listening = [c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]


@pytest.mark.skipif(sys.platform != "linux", reason="only a server that forks imports torch")
def test_importing_launch_starts_the_server_before_torch_but_not_in_a_rank(python):
    code = """if True:
        import psutil
        from everyrank._torch import versions
        versions.prepare_torch = lambda: exit(len(psutil.Process().children()))
        from everyrank import launch"""
    alone, rank = python("-c", code, each=[{}, {"RANK": 0}])
    assert (alone.returncode, rank.returncode, alone.stderr + rank.stderr) == (1, 0, "")
