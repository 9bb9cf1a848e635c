"""Run programs on the simulated accelerator. Every test in this folder has the marker ``sim``."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if HERE in item.path.parents:
            item.add_marker("sim")


@pytest.fixture(scope="session")
def simulator():
    """The folder that holds an up-to-date build."""
    folder = Path(os.environ.get("SIM_BUILD") or HERE.parents[1] / "build" / "sim").resolve()
    subprocess.run([sys.executable, HERE / "build.py", folder], check=True)
    return folder


@pytest.fixture(scope="session")
def on_sim(simulator, python, child_environment):
    """Run a fresh interpreter that has the simulator. Keywords are environment variables."""
    base = {
        "PYTHONPATH": f"{simulator}{os.pathsep}{child_environment['PYTHONPATH']}",
        "EVERYRANK_DEVICE": None,
    }

    def run(*python_args, timeout=120, **variables):
        return python(*python_args, each=[base | variables], timeout=timeout)[0]

    return run
