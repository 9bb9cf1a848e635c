"""The variables by which launchers tell a process that it is a rank."""

import os
from collections.abc import Mapping

TORCHRUNS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# The variable that holds a job's size, and who sets it. One launcher may start an earlier one.
_SIZES = {
    "OMPI_COMM_WORLD_SIZE": "mpirun",
    "MPI_LOCALNRANKS": "mpirun",
    "SLURM_STEP_NUM_TASKS": "srun",
    "PMI_SIZE": "mpirun",
    "WORLD_SIZE": "torchrun",
}
_PREFIXES = (
    *("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "PET_"),
    *("SLURM_", "OMPI_", "PMI_", "PMIX_", "MPI_LOCAL", "PBS_JOBID", "LSB_JOBID"),
)


def size_variable() -> str | None:
    """Name a variable which says that this process has peers. Asking needs no PyTorch."""
    return next((name for name in _SIZES if os.environ.get(name, "1") not in ("", "1")), None)


def launcher() -> str:
    """Name the command that started this job."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return "torchrun"
    return _SIZES[size_variable() or "WORLD_SIZE"]


def outside_any_job(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if not name.startswith(_PREFIXES)}
