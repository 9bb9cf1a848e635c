"""Fixtures that tests of several layers use."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from everyrank._launch.processes import loopback_interface

ROOT = Path(__file__).parents[1]
_JOB_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "SLURM_", "OMPI_", "TORCHELASTIC_")


def _environment():
    """No launcher's variables, the CPU, and loopback, wherever the tests run."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(_JOB_VARIABLES)}
    return kept | {"EVERYRANK_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": loopback_interface()}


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


@pytest.fixture
def own_project():
    """Put the helper, alone, and a script that uses it in a folder. Return the script's name."""

    def make(folder):
        for file in ("everyrank/accelerator.py", "tests/accelerator/programs/own_project.py"):
            shutil.copy(ROOT / file, folder)
        return "own_project.py"

    return make
