"""Open MPI's ``mpirun`` starts the trainer on two machines."""

import shlex

import pytest
from machines import Machine, need

pytestmark = pytest.mark.cluster


def test_mpirun_trains_as_one_machine_does(pair, root, trainer):
    need("openmpi-bin", "mpirun")
    first, second = pair
    trainer.copy_data(first.disk)
    # mpirun reaches another machine as `ssh HOST COMMAND`. Here it leaves the command in a file.
    remote, request = root / "remote", root / "request"
    path = shlex.quote(str(request))
    remote.write_text(
        f'#!/bin/sh\nshift\necho "$*" > {path}.new\nmv {path}.new {path}\nexec sleep infinity\n'
    )
    remote.chmod(0o700)
    second.start("sh", "-c", f"until [ -e {path} ]; do sleep 0.1; done; . {path}")

    options = ["--allow-run-as-root", "--mca", "plm_rsh_agent", remote, "--bind-to", "none"]
    job = ["-n", "2", "--host", "node0,node1", "-x", "MASTER_ADDR=node0"]
    first.run("mpirun", *options, *job, "python", *trainer.command)
    trainer.assert_as_on_one_machine(first.disk)
    _, weights = trainer.result(first.disk)
    assert second.bytes_sent() > sum(tensor.nbytes for tensor in weights.values())


def test_a_copy_of_the_helper_works_alone(root, own_project):
    need("openmpi-bin", "mpirun")
    with Machine(root, "node0", {"node0": "127.0.0.1"}) as machine:
        options = ["--allow-run-as-root", "--oversubscribe", "-n", "2"]
        log = machine.run("mpirun", *options, "python", own_project(machine.disk))
    assert all(f"rank {rank} of 2 on cpu: gradient 1.5" in log for rank in range(2)), log
