"""Reading a process's place from the variables of torchrun, Slurm and Open MPI."""

import pytest
import torch

from everyrank import init_distributed
from everyrank.accelerator import find_place

TORCHRUN = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4"
STEP = (
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=10 SLURM_PROCID=9 SLURM_LOCALID=1 "
    "SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=4(x2),2 SLURM_STEP_NODELIST=gpu[03-04,09]"
)
MPI = (
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2"
)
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
        (f"{MPI} {TORCHRUN}", (5, 8, 1, 4, "torchrun", None)),
        (STEP, (9, 10, 1, 2, "srun", "gpu03")),
        (f"{STEP} SLURM_NODEID=1", (9, 10, 1, 4, "srun", "gpu03")),
        (f"{STEP} SLURM_STEP_NODELIST=r[1-2]n[07,9],x", (9, 10, 1, 2, "srun", "r1n07")),
        (f"{STEP} SLURM_STEP_NODELIST=a,b[1-2]", (9, 10, 1, 2, "srun", "a")),
        (ONE_NODE, (9, 10, 1, 10, "srun", "127.0.0.1")),
        (MPI, (3, 4, 1, 2, "mpirun", None)),
        (f"{STEP} {MPI}", (3, 4, 1, 2, "mpirun", None)),
        (f"{MPI} OMPI_COMM_WORLD_LOCAL_SIZE=4", (3, 4, 1, 4, "mpirun", "127.0.0.1")),
    ],
)
def test_a_job(place, variables, expected):
    assert place(variables)[:6] == expected


@pytest.mark.parametrize(
    ("variables", "visible", "local"),
    [
        ("SLURM_GPUS_PER_TASK=1", 1, (0, 1)),
        ("SLURM_TRES_PER_TASK=gres/gpu:1", 1, (0, 1)),
        ("SLURM_GPUS_PER_TASK=1", 2, (1, 2)),  # --gpu-bind=none
        ("SLURM_NTASKS_PER_GPU=1", 1, (0, 1)),
        ("SLURM_GPUS_ON_NODE=2", 1, (0, 1)),  # --gpu-bind=single:1
        ("SLURM_NTASKS_PER_GPU=2 SLURM_GPUS_ON_NODE=1", 1, (1, 2)),
    ],
)
def test_a_task_counts_only_the_devices_it_sees(place, monkeypatch, variables, visible, local):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: visible)
    assert place(f"{STEP} {variables}")[2:4] == local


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
        f"{STEP} SLURM_PTY_PORT=4000",
    ],
)
def test_not_a_job(place, variables):
    assert place(variables) is None


def test_a_steps_ranks_share_a_port_that_other_steps_do_not(place):
    port = place(STEP).port
    assert 15000 <= port < 29000
    assert place("SLURM_PROCID=0 SLURM_NODEID=0").port == port != place("SLURM_STEP_ID=1").port


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ("RANK=first WORLD_SIZE=2", "RANK must be a whole number, not 'first'"),
        ("RANK=2 WORLD_SIZE=2", "rank 2 of 2"),
        ("RANK=0 WORLD_SIZE=0", "rank 0 of 0"),
        (f"{TORCHRUN} LOCAL_RANK=-1", "local rank -1 of 4"),
        (f"{TORCHRUN} LOCAL_RANK=4", "local rank 4 of 4"),
        ("OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK must be"),
        (f"{STEP} SLURM_NODEID=3", "SLURM_NODEID=3"),
    ],
)
def test_nonsense_is_named(place, variables, text):
    with pytest.raises(ValueError, match=text):
        place(variables)


@pytest.mark.parametrize("variables", [TORCHRUN, MPI, f"{STEP} SLURM_STEP_NODELIST="])
def test_a_job_with_no_address_says_what_to_set(place, variables):
    assert place(variables).address is None
    with pytest.raises(RuntimeError, match="Set MASTER_ADDR and MASTER_PORT"):
        init_distributed()
