"""Lessons under a cluster's launchers print what their notebooks hold, or say why they can't."""

import configparser
import re

import nbformat
import pytest
from machines import Machine, finish, need, torchrun
from test_cluster_slurm import login  # noqa: F401

from everyrank._base.lessons import ROOT, find_lesson

pytestmark = pytest.mark.cluster


def masked(text):
    masks = configparser.ConfigParser(interpolation=None)
    masks.read(ROOT / "tools/sanitize.cfg", encoding="utf-8")
    for name in masks.sections():
        text = re.sub(masks[name]["regex"], masks[name]["replace"], text)
    return text


@pytest.mark.parametrize(
    ("name", "ranks_each"), [("ddp_basics", 1), ("silent_bugs", 1), ("groups_and_meshes", 2)]
)
def test_a_lesson_gives_the_results_of_one_machine(pair, name, ranks_each):
    lesson = find_lesson(name)
    printed = masked("".join(finish(torchrun(pair, lesson.script, ranks=ranks_each))))
    cells = nbformat.read(lesson.notebook, as_version=4).cells
    stored = "".join(out.get("text", "") for cell in cells for out in cell.get("outputs", []))
    expected = masked(stored).splitlines()
    assert len(expected) > 5
    assert [line for line in expected if line not in printed] == [], printed
    assert pair[1].bytes_sent() > 100_000


@pytest.fixture
def start(request, root, launcher):
    """Start a lesson on some ranks of ``launcher``."""

    def on(machine, *command):
        return lambda name, ranks: machine.start(
            *command, "-n", ranks, "python", find_lesson(name).script
        )

    if launcher == "srun":
        yield on(request.getfixturevalue("login"), "srun")
        return
    need("openmpi-bin", "mpirun")
    with Machine(root, "node0", {"node0": "127.0.0.1"}) as machine:
        yield on(machine, "mpirun", "--allow-run-as-root", "--oversubscribe")


@pytest.mark.parametrize("launcher", ["mpirun", "srun"])
def test_hangs_gets_through_its_faults(start):
    log = start("hangs", 3).finish()
    assert "The ranks' calls don't match." in log and "exercise is still open" in log, log


@pytest.mark.parametrize("launcher", ["mpirun"])
def test_fault_tolerance_on_two_ranks_asks_for_a_third(start):
    log = start("fault_tolerance", 2).finish(status=1)
    assert "Both ranks stopped at step 12." in log and "Run `mpirun -n 3 " in log, log


@pytest.mark.parametrize("launcher", ["srun"])
def test_fault_tolerance_runs_on_three_ranks(start):
    log = start("fault_tolerance", 3).finish()
    assert "The ranks' calls don't match." in log, log
    assert "exactly the unbroken run's weights" in log and "exercise is still open" in log, log
