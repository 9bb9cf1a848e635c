"""One test, five kinds of group and seven bugs. A test that fails has caught its bug.

In this folder: pytest -v --tb=no test_planted_bugs.py
"""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing import assert_close

BUGS = [
    "two ranks assumed",
    "rows not gathered",
    "divides by own rows",
    "rank 0 sets a global",
    "reads before wait()",
    "stacked output",
    "no device given",
]
each_bug = pytest.mark.parametrize("bug", ["no bug", *BUGS])
shared: dict[str, Tensor] = {}
# The second is its name in PyTorch 2.11.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


def centred_batch(x: Tensor, bug: str) -> Tensor:
    ranks = 2 if bug == "two ranks assumed" else dist.get_world_size()
    total = torch.zeros(3, device=None if bug == "no device given" else x.device)
    total = total + x.sum(0)
    work: Any = dist.all_reduce(total, async_op=True)
    if bug != "reads before wait()":
        work.wait()
    mean = total / (len(x) if bug == "divides by own rows" else len(x) * ranks)
    work.wait()
    if bug == "rank 0 sets a global":  # where it should broadcast
        if dist.get_rank() == 0:
            shared["mean"] = mean
        dist.barrier()
        mean = shared.get("mean", torch.zeros_like(mean))
    if bug == "rows not gathered":
        return x - mean
    whole = x.new_empty((ranks, *x.shape) if bug == "stacked output" else (ranks * len(x), 3))
    all_gather_single(whole, x - mean)
    return whole.view(-1, 3)


def check_centred(bug: str, values: bool = True, device: str = "cpu") -> None:
    batch = torch.arange(dist.get_world_size() * 12.0, device=device).view(-1, 3)
    dist.barrier()
    time.sleep(0.1 * dist.get_rank())
    got = centred_batch(batch.chunk(dist.get_world_size())[dist.get_rank()], bug)
    assert got.shape == batch.shape
    if values:
        assert_close(got, batch - batch.mean(0))


@pytest.fixture
def device() -> str:
    """Keep the plugin's ranks on the CPU, on any machine."""
    return "cpu"


@each_bug
@pytest.mark.ranks(1)
def test_one_process(bug: str, device: str) -> None:
    check_centred(bug)


@each_bug
@pytest.mark.ranks(2)
def test_two_processes(bug: str, device: str) -> None:
    check_centred(bug)


@pytest.fixture
def fake_group() -> Iterator[None]:
    # Not at the top of the file, where every rank would pay for importing it.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=64)
    yield
    dist.destroy_process_group()


@each_bug
def test_fake_on_cpu(bug: str, fake_group: None) -> None:
    check_centred(bug, values=False)


@each_bug
def test_fake_on_meta(bug: str, fake_group: None) -> None:
    check_centred(bug, values=False, device="meta")


def test_fake_values_are_wrong(fake_group: None) -> None:
    with pytest.raises(AssertionError, match="not close"):
        check_centred("no bug")


@pytest.fixture
def threads(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    """Supply what the threaded group needs, and some builds of PyTorch lack."""
    from torch.testing._internal.distributed.multi_threaded_pg import ThreadLocalWorld

    if not hasattr(ThreadLocalWorld, "comms"):  # PyTorch 2.11 needs it to tidy up.
        monkeypatch.setattr(ThreadLocalWorld, "comms", [], raising=False)
    if not hasattr(dist, "HashStore"):  # On Windows, the threads meet at a file.
        store = partial(dist.FileStore, str(tmp_path / "store"))
        monkeypatch.setattr(dist, "HashStore", store, raising=False)


@each_bug
def test_two_threads(bug: str, threads: None) -> None:
    from torch.testing._internal.common_distributed import spawn_threads_and_init_comms

    @spawn_threads_and_init_comms(world_size=2)
    def on_threads(self: None) -> None:  # The decorator expects a method.
        check_centred(bug)

    on_threads(None)
