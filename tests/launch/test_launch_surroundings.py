"""Ranks share the state of the caller's process, and a full disk or a deleted folder is named."""

import json
import locale
import os
import random
import runpy
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch.distributed as dist

from everyrank import launch
from everyrank._cli import main
from everyrank._launch import client, processes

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


def test_ranks_take_on_what_the_caller_has_set_since_its_first_launch(
    start_method, tmp_path, monkeypatch
):
    def look():
        (file := Path(tempfile.gettempdir(), f"written by {dist.get_rank()}")).touch()
        return file.parent, file.stat().st_mode & 0o777, locale.setlocale(locale.LC_ALL)

    launch(int)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    mask, language, depth = (
        os.umask(0o077),
        locale.setlocale(locale.LC_ALL),
        sys.getrecursionlimit(),
    )
    try:
        locale.setlocale(locale.LC_ALL, "C")
        sys.setrecursionlimit(4321)
        assert launch(look) == [(tmp_path, 0o600, "C")] * 2
        assert launch(sys.getrecursionlimit) == [4321] * 2
    finally:
        os.umask(mask), locale.setlocale(locale.LC_ALL, language), sys.setrecursionlimit(depth)


def test_a_limit_that_the_caller_has_changed_reaches_the_ranks(monkeypatch):
    resource = pytest.importorskip("resource")
    launch(int)
    monkeypatch.setattr(client, "_client", client._client)  # Later tests go on with this one.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft - 1, hard))
    try:
        assert launch(resource.getrlimit, resource.RLIMIT_NOFILE) == [(soft - 1, hard)] * 2
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_name_imported_from_random_or_os_means_the_ranks_own():
    draw, numpy_draw, environ = random.random, np.random.rand, os.environ
    first, second = launch(lambda: (draw(), numpy_draw(), environ["RANK"]))
    assert all(one != other for one, other in zip(first, second, strict=True))


def test_on_windows_ctrl_c_is_kept_from_ranks_and_a_dead_child_spares_no_rank(monkeypatch):
    killed = []

    def gone():
        raise psutil.NoSuchProcess(2)

    rank = SimpleNamespace(children=lambda **_: [SimpleNamespace(kill=gone)])
    rank.kill = lambda: killed.append("rank")
    with monkeypatch.context() as windows:
        windows.setattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 512, raising=False)
        windows.setattr(psutil, "Process", lambda _: rank)
        windows.setattr(sys, "platform", "win32")
        there = runpy.run_path(processes.__file__)
        there["kill_rank"](1)
    assert (there["APART"], killed) == ({"creationflags": 512}, ["rank"])


@pytest.mark.skipif(sys.platform != "linux", reason="only a server that forks imports torch")
def test_importing_launch_starts_the_server_before_torch_but_not_in_a_rank(python):
    code = """if True:
        import psutil
        from everyrank._torch import versions
        versions.prepare_torch = lambda: exit(len(psutil.Process().children()))
        from everyrank import launch"""
    alone, rank = python("-c", code, each=[{}, {"RANK": 0}])
    assert (alone.returncode, rank.returncode, alone.stderr + rank.stderr) == (1, 0, "")
