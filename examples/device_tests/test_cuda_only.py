"""A test in the style of PyTorch's own suite, which is skipped without two CUDA devices."""

import unittest

import torch
import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase, requires_nccl


@requires_nccl()
@unittest.skipIf(torch.cuda.device_count() < 2, "needs 2 GPUs")
class TestOriginal(MultiProcessTestCase):
    world_size = 2

    def setUp(self) -> None:
        super().setUp()
        self._spawn_processes()

    def test_original(self) -> None:
        torch.cuda.set_device(self.rank)
        store = dist.FileStore(self.file_name, 2)
        dist.init_process_group("nccl", store=store, rank=self.rank, world_size=2)
        x = torch.full((4,), self.rank + 1.0).cuda()
        dist.all_reduce(x)
        self.assertEqual(x.tolist(), [3.0] * 4)
