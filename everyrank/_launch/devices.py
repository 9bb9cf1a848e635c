"""The course's policy on devices, which adds to the helper's what a lesson needs to run anywhere.

Ranks may share a GPU, one that the build has no kernels for is passed over, and ranks on the CPU
see none.
"""

import functools
import os
import re
from typing import NamedTuple

import torch

from everyrank.accelerator import Place, choose_device, say

ALONE = Place(rank=0, world_size=1, local_rank=0, local_size=1)
# A generous guess at what a rank takes of a shared device before it has a model.
_BYTES_TO_SHARE = 1 << 30

say_once = functools.cache(say)


class Setup(NamedTuple):
    device: torch.device
    environ: dict[str, str]
    mask: dict[str, str]
    """Variables that hide the accelerator from a rank on the CPU. Even Adam would open it."""
    note: str = ""
    """What to tell the user, as when an accelerator was passed over or is shared."""

    @property
    def is_shared(self) -> bool:
        return "NCCL_HOSTID" in self.environ


def decide(place: Place, asked: str | torch.device | None = None) -> Setup:
    # Counting doesn't start the driver, as is_available does. After that, no mask would work.
    count, asked = torch.accelerator.device_count(), asked or os.environ.get("EVERYRANK_DEVICE")
    too_few = 0 < count < place.local_size
    if shared := too_few and shares_devices():
        turn = place._replace(local_rank=place.local_rank % count, local_size=count)
        device, note = choose_device(turn, asked)
    else:
        device, note = choose_device(place, asked)
        if note and too_few and device.type == "cpu":
            note += " To let ranks share a device, set EVERYRANK_SHARE_DEVICES=1."
    if device.type == "cuda" and (unfit := _without_kernels(min(count, place.local_size))):
        why = (
            f"this build of PyTorch ({torch.__version__}) has no kernels for the {unfit}. Pick one "
            "for another version of CUDA at https://pytorch.org/get-started/locally/"
        )
        if asked or place.scheduled or place.local_size < place.world_size:
            raise RuntimeError(f"Rank {place.rank} can't run: {why} or set EVERYRANK_DEVICE=cpu.")
        device, note = torch.device("cpu"), f"Using the CPU, because {why}"
    if device.type == "cpu":
        return Setup(device, place.variables(), _mask() if count else {}, note)
    return _shared(device, place, count) if shared else Setup(device, place.variables(), {}, note)


def shares_devices() -> bool:
    if (value := os.environ.get("EVERYRANK_SHARE_DEVICES", "")) not in ("", "0", "1"):
        raise ValueError(f"EVERYRANK_SHARE_DEVICES must be 1 or 0, not {value!r}.")
    return value == "1"


def _mask() -> dict[str, str]:
    kind = str(torch.accelerator.current_accelerator()).upper()
    vendors = [kind, "HIP"] if torch.version.hip else [kind]
    return {f"{vendor}_VISIBLE_DEVICES": "-1" for vendor in vendors}


def _shared(device: torch.device, place: Place, count: int) -> Setup:
    describe = torch.get_device_module(device).get_device_properties
    memory = min(describe(index).total_memory for index in range(count))
    if place.local_size > (most := memory // _BYTES_TO_SHARE * count):
        raise RuntimeError(
            f"{place.local_size} ranks can't share {count} {device.type} device(s) of "
            f"{memory / 2**30:.1f} GiB: at 1 GiB each, there is room for {most}. Use fewer ranks, "
            "or unset EVERYRANK_SHARE_DEVICES to use the CPU."
        )
    # NCCL refuses two ranks on one device, unless it takes them for two machines' ranks.
    environ = place.variables() | {"NCCL_HOSTID": f"everyrank-{place.rank}", "NCCL_IB_DISABLE": "1"}
    if place.local_size == place.world_size:
        environ["NCCL_SOCKET_IFNAME"] = "lo"
    note = "Ranks share a device and talk through sockets. Results hold, but timings mean nothing."
    return Setup(device, environ, {}, note)


def _without_kernels(count: int) -> str | None:
    """Name one of the first NVIDIA GPUs that this build can't compute on, if there is one."""
    # A binary (sm) runs on later GPUs of its generation, and portable code on all later ones.
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for gpu in map(torch.cuda.get_device_properties, range(count if builds else 0)):
        if not any(
            (int(major), int(minor)) <= (gpu.major, gpu.minor)
            and (form == "compute" or int(major) == gpu.major)
            for form, major, minor in builds
        ):
            return gpu.name
    return None
