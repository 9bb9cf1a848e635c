"""``everyrank watch`` on two machines that share a cable and nothing else."""

import json
import shutil
from pathlib import Path

import pytest
from machines import finish, torchrun, until

pytestmark = pytest.mark.cluster

WATCH = ("-m", "everyrank", "watch", "--out=run", "own_script.py")


@pytest.fixture
def machines(pair):
    for machine in pair:
        shutil.copy(Path(__file__).parent / "programs/own_script.py", machine.disk)
    return pair


def test_a_mismatch_ends_the_job_on_both_machines_and_is_told_once(machines):
    first, second = finish(torchrun(machines, *WATCH, "--fault"), status=1)
    assert (first + second).count("Likely cause") == 1
    assert "`if rank == 0 and step == 30`" in " ".join(first.split())
    found = machines[0].run("python", "-m", "everyrank", "explain", "run", "--json")
    assert json.loads(found)["culprits"] == [0]


def test_the_other_machines_straggler_is_named_and_no_port_is_added(machines):
    agents = torchrun(machines, *WATCH, "--wait")
    until(lambda: all("waiting" in agent.output() for agent in agents), agents[0].output)
    ports = [m.run("ss", "--no-header", "--listening", "--tcp", "--udp") for m in machines]
    assert [len(each.splitlines()) for each in ports] == [2, 1], ports  # Gloo's, and one store.
    for machine in machines:
        (machine.disk / "go").touch()
    first, _ = finish(agents)
    assert "a straggler, rank 1" in first and "time.sleep(0.08 * (rank == 1))" in first
    trace = json.loads((machines[0].disk / "run/trace.json").read_text())
    assert {event["pid"] for event in trace["traceEvents"]} == {0, 1}
    assert not list((machines[1].disk / "run").iterdir())
