import os

import pytest
import torch.distributed as dist

from everyrank import accelerator


@pytest.fixture(autouse=True)
def no_group_is_left(plain_environment, monkeypatch):
    monkeypatch.setattr(accelerator, "_kept", [])
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    if dist.is_initialized():
        dist.destroy_process_group()
