"""``torch.sim``: the part of ``torch.cuda``'s interface that PyTorch and the course use."""

import contextlib
import os
import uuid
from typing import NamedTuple

import _sim_native as native
import torch

_lazy_init = native.initialize
_is_in_bad_fork = native.is_in_bad_fork
is_initialized = native.is_initialized


def is_available():
    """Ask the runtime, which from then on ignores changes to ``SIM_VISIBLE_DEVICES``."""
    return bool(native.visible_devices())


def device_count():
    """Count without asking the runtime, until the device has been used. CUDA's does the same."""
    return len(native.visible_devices() if is_initialized() else native.read_mask())


def current_device():
    return torch.accelerator.current_device_index()


def _index(device):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def set_device(device):
    torch.accelerator.set_device_index(_index(device))


def device(device):
    return torch.accelerator.device_index(_index(device))


class Properties(NamedTuple):
    name: str
    uuid: uuid.UUID
    total_memory: int


def get_device_properties(device=None):
    memory = int(float(os.environ.get("SIM_MEMORY_GB", "80")) * 2**30)
    identity = uuid.UUID(int=native.physical_index(_index(device)) + 1)
    return Properties("Simulated accelerator", identity, memory)


def get_device_name(device=None):
    return get_device_properties(device).name


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation=True):
    return True


def empty_cache():
    pass


# Streams.


def synchronize(device=None):
    torch.accelerator.synchronize(_index(device))


def current_stream(device=None):
    return torch.accelerator.current_stream(_index(device))


def Stream(device=None, priority=0):
    return torch.Stream(torch.device("sim", _index(device)))


def Event(**options):
    return torch.Event("sim")


def stream(stream):
    return contextlib.nullcontext()


# Random numbers.


def _generator(device=None):
    _lazy_init()
    return native.default_generator(_index(device))


def manual_seed(seed):
    _generator().manual_seed(seed)


def manual_seed_all(seed):
    native.seed_all(int(seed) % 2**64)


def seed():
    _generator().seed()


def initial_seed():
    return _generator().initial_seed()


def get_rng_state(device="sim"):
    return _generator(device).get_state()


def set_rng_state(new_state, device="sim"):
    _generator(device).set_state(new_state)
