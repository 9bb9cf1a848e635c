"""Check this machine or a job's machines, and explain what is wrong."""

import os
import sys

from everyrank._tools.doctor import bounded, machine, network, software, variables
from everyrank._tools.doctor.report import Report


def examine(timeout: float, join: bool) -> int:
    """Print a report, and return the exit code."""
    report = Report()
    software.describe(report)
    variables.check_own(report)
    machine.check(report)
    address = network.check(report)
    if not software.check_torch(report):
        names = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
        if rank := next(filter(None, map(os.environ.get, names)), None):
            report.facts["Rank"] = f"{rank}, which can't join the job without PyTorch"
        return _leave(report.show())
    # These import torch, which may be the very thing that is broken.
    from everyrank._tools.doctor import alone, devices, job

    place = job.find(report, join)
    devices.check(report)
    if place is not None:
        return _leave(job.run(report, place, address, timeout))
    alone.run(report, timeout)
    return _leave(report.show())


def _leave(code: int) -> int:
    if bounded.any_abandoned():
        # A thread that is stuck inside a backend can hang or abort the interpreter's shutdown.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    return code
