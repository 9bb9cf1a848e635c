"""Compare the accelerators that the machine has with those that PyTorch can use."""

import os
import subprocess
from collections import Counter
from typing import NamedTuple

import torch

from everyrank._launch.devices import Setup, decide
from everyrank._tools.doctor.report import Report, count, gist
from everyrank._tools.doctor.software import INSTALL
from everyrank.accelerator import Place

_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


class Seen(NamedTuple):
    built: str | None
    """The type of accelerator that this build of PyTorch is for."""
    usable: list[str]
    installed: list[str]
    """The GPUs that NVIDIA's driver lists, whatever PyTorch sees."""
    driver: str = ""
    error: str = ""


def check(report: Report) -> None:
    seen = look()
    masks = " ".join(f"{name}={os.environ[name]!r}" for name in _MASKS if name in os.environ)
    if seen.usable:
        devices = f"{seen.built}: {_tally(seen.usable)}"
    elif seen.built and not (seen.installed or masks or seen.error):
        devices = f"the CPU (a {seen.built} build that finds no GPU, which is fine)"
    else:
        devices = "the CPU"
    report.facts["Devices"] = f"{devices}, with {masks}" if masks else devices
    if seen.driver:
        report.facts["Driver"] = seen.driver

    # Whoever asks for the CPU loses nothing to a GPU that doesn't work.
    note = report.warn if os.environ.get("EVERYRANK_DEVICE") == "cpu" else report.problem
    gpus = _tally(seen.installed)
    if seen.usable:
        return
    if seen.installed and seen.built != "cuda":
        note(
            f"This machine has {gpus}, but PyTorch {torch.__version__} was built without CUDA.",
            f"Install a CUDA build ({INSTALL}), or set EVERYRANK_DEVICE=cpu.",
        )
    elif "too old" in seen.error:
        note(
            f"The driver is too old for this build of PyTorch, which needs CUDA "
            f"{torch.version.cuda}. {seen.error}",
            f"Update the driver, or install a build for an older CUDA: {INSTALL}",
        )
    elif masks and seen.built:
        report.warn(
            f"PyTorch sees no GPU, and {masks} "
            + (f"may be hiding {gpus}." if gpus else "may be hiding some."),
            "Unless you mean it, unset the variable. Under Slurm, ask for GPUs with --gpus.",
        )
    elif seen.installed or seen.error:
        (note if seen.installed else report.warn)(
            f"PyTorch can't use {gpus or 'any GPU'}. {seen.error}",
            "If the driver was just updated, reboot. Start a Docker container with --gpus all. "
            "To do without a GPU, set EVERYRANK_DEVICE=cpu.",
        )


def look() -> Seen:
    built = torch.accelerator.current_accelerator()
    installed, driver, error = _ask_nvidia()
    usable: list[str] = []
    try:
        if built and torch.accelerator.is_available():
            name = getattr(torch.get_device_module(built), "get_device_name", lambda _: built.type)
            usable = [name(index) for index in range(torch.accelerator.device_count())]
        elif built and built.type == "cuda" and installed:
            torch.cuda.init()  # is_available says only no. This raises the reason.
    except Exception as failure:
        error = gist(failure)
    return Seen(built.type if built else None, usable, installed, driver, error)


def choose(report: Report, place: Place) -> Setup | None:
    """Return what the rank at ``place`` would run on, or report why it gets nothing."""
    try:
        setup = decide(place)
    except (RuntimeError, ValueError) as error:
        what = f"{count(place.world_size, 'rank')} can't get a device."
        report.problem(what, str(error), blocks=True)
        return None
    if setup.note:
        report.facts["Groups"] = setup.note
    return setup


def try_out(report: Report, device: torch.device) -> str | None:
    """Run a kernel on an accelerator, and return what tells it from the machine's others."""
    try:
        torch.accelerator.set_device_index(device.index)
        torch.ones(1, device=device).add(1).item()
    except Exception as error:
        report.problem(
            f"PyTorch sees {device} but can't compute on it. {gist(error)}",
            "If it is busy or out of memory, end what is using it. If there is no kernel image, "
            f"install a build that supports this GPU: {INSTALL}",
            blocks=True,
        )
        return None
    describe = getattr(torch.get_device_module(device), "get_device_properties", lambda _: None)
    uuid = getattr(describe(device.index), "uuid", None)
    return str(uuid or (device.index, *map(os.environ.get, _MASKS)))


def _ask_nvidia() -> tuple[list[str], str, str]:
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20)
    except OSError:
        return [], "", ""
    except subprocess.TimeoutExpired:
        return [], "", "nvidia-smi doesn't answer."
    if done.returncode:
        return [], "", f"nvidia-smi says: {' '.join((done.stdout + done.stderr).split())}"
    rows = [line.rsplit(", ", 1) for line in done.stdout.splitlines() if ", " in line]
    return [name for name, _ in rows], rows[0][1] if rows else "", ""


def _tally(names: list[str]) -> str:
    return ", ".join(f"{number} x {name}" for name, number in Counter(names).items())
