"""Versions, and whether PyTorch is there and can be distributed."""

import platform
import sys
from importlib import import_module, metadata

from everyrank._tools.doctor.report import Report, gist
from everyrank._torch.versions import too_old

INSTALL = "https://pytorch.org/get-started/locally/"


def describe(report: Report) -> None:
    try:
        report.facts["everyrank"] = metadata.version("everyrank")
    except metadata.PackageNotFoundError:
        report.facts["everyrank"] = "not installed"
    report.facts["Python"] = platform.python_version()
    report.facts["Interpreter"] = sys.executable
    report.facts["System"] = f"{platform.system()} {platform.machine()}"


def check_torch(report: Report) -> bool:
    """Return whether the checks that need ``torch.distributed`` can run."""
    fix = f"Install an official build for this Python, {sys.executable}: {INSTALL}"
    try:
        torch = import_module("torch")
    except Exception as error:  # A missing shared library is an OSError.
        report.problem(f"PyTorch doesn't import. {gist(error)}", fix)
        return False
    if not hasattr(torch, "distributed"):
        where = torch.__file__ or next(iter(torch.__path__))
        report.problem(
            f"`import torch` finds {where}, which is not a whole PyTorch.",
            f"If that is yours, rename it. Otherwise reinstall PyTorch: {INSTALL}",
        )
        return False
    report.facts["PyTorch"] = str(torch.__version__)
    if not torch.distributed.is_available():
        report.problem("This build of PyTorch has no torch.distributed.", fix)
        return False
    if advice := too_old(torch.__version__):
        report.problem(f"PyTorch {torch.__version__} is too old.", advice)
        return False
    backends = ("gloo", "nccl", "xccl", "mpi", "ucc")
    report.facts["Backends"] = ", ".join(filter(torch.distributed.is_backend_available, backends))
    return True
