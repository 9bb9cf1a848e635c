"""Fixtures that tests of several layers use."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest

from everyrank._base.launchers import outside_any_job
from everyrank._launch.processes import loopback_interface

ROOT = Path(__file__).parents[1]


def _environment():
    """No launcher's variables, the CPU, and loopback, wherever the tests run."""
    kept = outside_any_job(os.environ)
    return kept | {"EVERYRANK_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": loopback_interface()}


@pytest.fixture(autouse=True)
def _environment_restored():
    """A group made in this process exports a launcher's variables. Later tests mustn't see them."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def _ctrl_c_raises():
    """A shell's background job starts with SIGINT ignored, and its children inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def plain_environment(monkeypatch):
    wanted = _environment()
    for name in os.environ.keys() - wanted.keys():
        monkeypatch.delenv(name)
    for name in ("EVERYRANK_DEVICE", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(name, wanted[name])


@pytest.fixture(scope="session")
def child_environment():
    path = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    return _environment() | {"PYTHONPATH": os.pathsep.join(path)}


@pytest.fixture(scope="session")
def python(child_environment):
    """Run a fresh interpreter for each dict of extra variables, all at once. None unsets one."""

    def run(*args, each=({},), timeout=120):
        processes = [
            subprocess.Popen(
                [sys.executable, *map(str, args)],
                env={
                    name: str(value)
                    for name, value in (child_environment | variables).items()
                    if value is not None
                },
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for variables in each
        ]
        try:
            outputs = [process.communicate(timeout=timeout) for process in processes]
        finally:
            for process in processes:
                if process.poll() is None:
                    for child in psutil.Process(process.pid).children(recursive=True):
                        child.kill()
                    process.kill()
        return [
            subprocess.CompletedProcess(process.args, process.returncode, *output)
            for process, output in zip(processes, outputs, strict=True)
        ]

    return run


@pytest.fixture(scope="session")
def watched_jobs(python, tmp_path_factory):
    """Run a file of jobs under `everyrank watch`. Return their exit codes, output and --out."""

    def run(jobs, python=python):
        folder = tmp_path_factory.mktemp("jobs")
        driver = ROOT / "tests/watch/programs/forked_jobs.py"
        done = python("-m", "everyrank", "watch", driver, jobs, folder, timeout=600)
        done = done[0] if isinstance(done, list) else done
        assert done.returncode == 0, done.stderr
        return {
            job.name: SimpleNamespace(
                codes=json.loads((job / "codes.json").read_text()),
                text=" ".join(" ".join(f.read_text() for f in sorted(job.glob("*.txt"))).split()),
                out=job / "out",
            )
            for job in folder.iterdir()
        }

    return run


@pytest.fixture
def own_project():
    """Put the helper, alone, and a script that uses it in a folder. Return the script's name."""

    def make(folder):
        for file in ("everyrank/accelerator.py", "tests/accelerator/programs/own_project.py"):
            shutil.copy(ROOT / file, folder)
        return "own_project.py"

    return make


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the working tree, so that uncommitted changes are tested too."""
    root = tmp_path_factory.mktemp("repository")
    unwanted = shutil.ignore_patterns(".git", ".venv", ".*_cache", "_build", "build", "lessons")
    shutil.copytree(ROOT, root, ignore=unwanted, dirs_exist_ok=True)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        subprocess.run([*git, *words], cwd=root, check=True, timeout=300)
    return root
