"""The environment variables that everyrank reads."""

import difflib
import os
from pathlib import Path

from everyrank._launch.client import uses_fork
from everyrank._tools.doctor.machine import why_unwritable
from everyrank._tools.doctor.report import Report

_NAMES = "CACHE CIFAR10 COMPARE DEVICE FIGURES SHARE_DEVICES START_METHOD WATCH WATCH_RANK"
OWN = tuple(f"EVERYRANK_{name}" for name in _NAMES.split())


def check_own(report: Report) -> None:
    """Check all but ``EVERYRANK_DEVICE``, which needs torch."""
    own = {k: v for k, v in sorted(os.environ.items()) if k.startswith("EVERYRANK_") and v}
    if own:
        report.facts["Variables"] = " ".join(f"{name}={value}" for name, value in own.items())
    for name in own:
        if name not in OWN:
            close = difflib.get_close_matches(name, OWN, 1, 0.8)
            report.warn(
                f"{name} is set, but nothing reads it.",
                f"Did you mean {close[0]}?" if close else f"The variables are {', '.join(OWN)}.",
            )
    try:
        uses_fork()
    except ValueError as error:
        report.problem("launch can't start ranks.", str(error), blocks=True)
    data = own.get("EVERYRANK_CIFAR10", "generated")
    if data not in ("generated", "cached") and not os.access(os.path.expanduser(data), os.R_OK):
        report.problem(
            f"EVERYRANK_CIFAR10={data} doesn't exist or can't be read.",
            "Set it to an archive or a folder of CIFAR-10, or to `generated`, or unset it.",
        )
    for name in ("EVERYRANK_CACHE", "EVERYRANK_FIGURES"):
        if name in own:
            folder = Path(os.path.expanduser(own[name])).absolute()
            # These folders are made on first use.
            nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
            if reason := why_unwritable(nearest):
                report.problem(
                    f"{name}={own[name]} can't be written to ({reason}).",
                    "Set it to a writable folder, or unset it.",
                )
