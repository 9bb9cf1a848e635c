"""Tests for any device, on PyTorch's own test classes. In this folder: pytest -v test_ported.py"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from checks import check_collectives, check_compiled_ddp, check_fsdp
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.testing._internal.common_distributed import MultiProcContinuousTest


@contextmanager
def rank_setup(device_type: str) -> Iterator[torch.device]:
    device = torch.device("cpu")
    present = torch.accelerator.current_accelerator(check_available=True) or device
    if device_type != "cpu":
        assert device_type == present.type, f"this machine has no {device_type} device"
        device = torch.device(device_type, dist.get_rank())
        torch.accelerator.set_device_index(dist.get_rank())
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    try:
        yield device
    finally:
        torch.compiler.reset()


class TwoRanks(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls) -> str:
        return dist.get_default_backend_for_device(str(cls.device_type))

    def setUp(self) -> None:
        if not dist.is_backend_available(self.backend_str()):
            self.skipTest(f"needs {self.backend_str()}")
        if self.device_type != "cpu" and torch.accelerator.device_count() < self.world_size:
            self.skipTest(f"needs {self.world_size} devices")
        super().setUp()


class TestPorted(TwoRanks):
    def test_collectives(self, device: str) -> None:
        with rank_setup(torch.device(device).type) as mine:
            check_collectives(mine)

    def test_compiled_ddp(self, device: str) -> None:
        with rank_setup(torch.device(device).type) as mine:
            check_compiled_ddp(mine)

    def test_fsdp(self, device: str) -> None:
        with rank_setup(torch.device(device).type) as mine:
            check_fsdp(mine)


instantiate_device_type_tests(TestPorted, globals(), allow_xpu=True)
