"""Outside a job: start ranks as a lesson does, and have them all-reduce."""

import os

import torch

from everyrank._base.launchers import TORCHRUNS
from everyrank._launch.api import launch
from everyrank._launch.devices import ALONE
from everyrank._tools.doctor import devices, trial
from everyrank._tools.doctor.report import Report, gist
from everyrank.accelerator import Place


def run(report: Report, timeout: float) -> None:
    report.facts["All-reduce"] = "not tried"
    own = devices.choose(report, ALONE)
    if own is None:
        return
    size = 2
    if own.device.type != "cpu":
        devices.try_out(report, own.device)
        size = max(2, torch.accelerator.device_count())
    setup = devices.choose(report, Place(0, size, 0, size))
    if setup is None or report.blocked:
        return
    device = setup.device.type
    # With a past job's variables, launch would wait for that job's ranks.
    stale = {name: os.environ.pop(name) for name in TORCHRUNS if name in os.environ}
    try:
        results = launch(trial.all_reduce, world_size=size, device=device, timeout=timeout)
    except Exception as error:
        report.facts["All-reduce"] = "failed"
        report.problem(
            f"{size} ranks on {device} couldn't all-reduce. {gist(error)}",
            "Mend anything else in this report first. On a slow machine, raise --timeout. "
            "On GPUs, NCCL_DEBUG=INFO says more, and EVERYRANK_DEVICE=cpu does without them.",
        )
    else:
        trial.judge(report, results)
    finally:
        os.environ.update(stale)
