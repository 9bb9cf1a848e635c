"""Reading a process's place from the variables of torchrun, Slurm, Open MPI and MPICH."""

import contextlib
import os
import subprocess
import sys

import pytest

from everyrank import init_distributed
from everyrank._base.launchers import launcher
from everyrank.accelerator import find_address, find_place, slurm_deals_out_devices

TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4"
STEP = (
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=10 SLURM_PROCID=9 SLURM_LOCALID=1 "
    "SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_STEP_NODELIST=gpu[03-04,09]"
)
MPI = (
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2"
)
MPICH = "PMI_RANK=3 PMI_SIZE=4 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2"
ONE_NODE = f"{STEP} SLURM_NODEID=0 SLURM_STEP_TASKS_PER_NODE=10"


@pytest.fixture
def place(monkeypatch):
    def place(variables):
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("=", 1))
        return find_place()

    return place


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (TORCHRUN, (5, 8, 1, 4, "torchrun", None)),
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_SIZE=4", (5, 8, 1, 4, "torchrun", None)),
        ("RANK=1 WORLD_SIZE=2", (1, 2, 0, 1, "torchrun", None)),
        (f"{STEP} {TORCHRUN} TORCHELASTIC_RUN_ID=x", (5, 8, 1, 4, "torchrun", None)),
        (f"{MPI} {TORCHRUN}", (5, 8, 1, 4, "mpirun", None)),
        (STEP, (9, 10, 1, 2, "srun", "gpu03")),
        (f"{STEP} SLURM_NODEID=1", (9, 10, 1, 4, "srun", "gpu03")),
        (f"{STEP} SLURM_STEP_NODELIST=r[1-2]n[07,9],x", (9, 10, 1, 2, "srun", "r1n07")),
        (f"{STEP} SLURM_STEP_NODELIST=a,b[1-2]", (9, 10, 1, 2, "srun", "a")),
        (ONE_NODE, (9, 10, 1, 10, "srun", "127.0.0.1")),
        (MPI, (3, 4, 1, 2, "mpirun", None)),
        (f"{STEP} {MPI}", (3, 4, 1, 2, "mpirun", None)),
        (f"{MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4", (3, 4, 1, 4, "mpirun", "127.0.0.1")),
        (MPICH, (3, 4, 1, 2, "mpirun", None)),
        (f"{STEP} {MPICH}", (3, 4, 1, 2, "mpirun", None)),  # It reaches other nodes by srun.
        (f"{MPICH} MPI_LOCALNRANKS=4", (3, 4, 1, 4, "mpirun", "127.0.0.1")),
        ("PMI_RANK=3 PMI_SIZE=4", (3, 4, 0, 1, "mpirun", None)),
        (f"{STEP} PMI_RANK=9 PMI_SIZE=10", (9, 10, 1, 2, "srun", "gpu03")),  # --mpi=pmi2
        (f"{STEP} SLURM_PTY_PORT=4000", (9, 10, 1, 2, "srun", "gpu03")),  # The shell's variable
    ],
)
def test_a_job(place, variables, expected):
    found, address = place(variables), None
    with contextlib.suppress(RuntimeError):
        address = find_address(found)[0]
    assert (*found[:4], launcher(), address) == expected


@pytest.mark.parametrize(
    ("variables", "visible", "own"),
    [
        ("SLURM_GPUS_PER_TASK=1", 1, True),
        ("SLURM_GPUS_PER_TASK=3", 3, True),
        ("SLURM_TRES_PER_TASK=gres/gpu:1", 1, True),
        ("SLURM_GPUS_PER_TASK=1", 4, False),  # --gpu-bind=none
        ("SLURM_NTASKS_PER_GPU=1", 1, True),
        ("SLURM_GPUS_ON_NODE=4", 1, True),  # --gpu-bind=single:1
        ("SLURM_GPUS_ON_NODE=4", 3, False),  # One has failed.
        ("SLURM_NTASKS_PER_GPU=4 SLURM_GPUS_ON_NODE=1", 1, False),
    ],
)
def test_a_task_keeps_its_local_rank_whatever_it_sees(place, variables, visible, own):
    found = place(f"{STEP} SLURM_NODEID=0 {variables}")
    assert (found.local_rank, found.local_size, slurm_deals_out_devices(found, visible)) == (
        1,
        4,
        own,
    )
    assert not slurm_deals_out_devices(place(f"{TORCHRUN} TORCHELASTIC_RUN_ID=x"), visible)


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
def test_only_a_command_in_the_shell_of_srun_pty_is_alone(place, monkeypatch):
    ours, terminal = os.openpty()
    with (
        subprocess.Popen(["cat"], stdin=terminal) as shell,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as task,
    ):
        try:
            assert place(f"{STEP} SLURM_PTY_PORT=4000 SLURM_TASK_PID={task.pid}").world_size == 10
            assert place(f"SLURM_TASK_PID={shell.pid}") is None
            monkeypatch.setattr(os, "getpgrp", lambda: shell.pid)  # srun --pty python train.py
            assert find_place().world_size == 10
        finally:
            shell.kill()
            os.close(ours)
            os.close(terminal)


@pytest.mark.parametrize(
    "variables",
    [
        "",
        "RANK= WORLD_SIZE=",
        "WORLD_SIZE=4",
        "SLURM_JOB_ID=7 SLURM_NTASKS=4 SLURM_PROCID=0 SLURM_LOCALID=0",
        f"{STEP} SLURM_STEP_NUM_TASKS=1",
        f"{STEP} SLURM_STEP_ID=4294967290",
        f"{STEP} SLURM_STEP_ID=-6",
    ],
)
def test_not_a_job(place, variables):
    assert place(variables) is None


def test_a_steps_ranks_share_a_port_that_other_steps_do_not(place):
    port = find_address(place(STEP))[1]
    assert 15000 <= port < 29000
    assert find_address(place("SLURM_PROCID=0 SLURM_NODEID=0"))[1] == port
    assert find_address(place("SLURM_STEP_ID=1"))[1] != port


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ("RANK=first WORLD_SIZE=2", "RANK must be a whole number, not 'first'"),
        ("RANK=2 WORLD_SIZE=2", "'RANK': '2', 'WORLD_SIZE': '2'"),
        ("RANK=0 WORLD_SIZE=0", "'WORLD_SIZE': '0'"),
        (f"{TORCHRUN} LOCAL_RANK=-1", "'LOCAL_RANK': '-1'"),
        (f"{TORCHRUN} LOCAL_RANK=4", "'LOCAL_RANK': '4'"),
        ("OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK must be"),
        (f"{STEP} SLURM_NODEID=3", "'LOCAL_WORLD_SIZE': '0'"),
    ],
)
def test_nonsense_is_named(place, variables, text):
    with pytest.raises(ValueError, match=text):
        place(variables)


@pytest.mark.parametrize("variables", [TORCHRUN, MPI, MPICH, f"{STEP} SLURM_STEP_NODELIST="])
def test_a_job_with_no_address_says_what_to_set(place, variables):
    assert place(variables)
    with pytest.raises(RuntimeError, match="Set MASTER_ADDR and MASTER_PORT"):
        init_distributed()
