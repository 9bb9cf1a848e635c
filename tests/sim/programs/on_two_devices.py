"""Tests that need the simulator in their own process. test_sim_strictness.py runs them."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from everyrank import current_device

two_ranks = pytest.mark.ranks(2, timeout=60)


def ones(size=2):
    return torch.ones(size, device=current_device())


def regroup(**options):
    """Replace the launcher's group with one made by hand."""
    rank, store = dist.get_rank(), dist.PrefixStore("by hand", dist.group.WORLD.get_group_store())
    dist.destroy_process_group()
    dist.init_process_group("simccl", store=store, rank=rank, world_size=2, **options)


def hold_back_rank_1(tmp_path):
    """Keep rank 1 here until rank 0 calls the result."""
    deadline = time.monotonic() + 20
    while dist.get_rank() == 1 and not (tmp_path / "go").exists():
        assert time.monotonic() < deadline, "rank 0 blocked where it should have gone on"
        time.sleep(0.01)
    return (tmp_path / "go").touch


# Mistakes that the CPU lets through.


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(2, 2), (3, 2)), (nn.Conv2d(2, 2, 1), (1, 2, 3, 3)), (nn.BatchNorm1d(2), (3, 2))],
    ids=["linear", "convolution", "batch_norm"],
)
def test_a_forgotten_move_is_an_error(layer, shape):
    x = torch.ones(shape)
    with pytest.raises(RuntimeError, match="same device"):
        layer(x.to("sim"))
    expected = layer(x)
    with pytest.raises(RuntimeError, match="same device"):
        layer.to("sim")(x)
    torch.testing.assert_close(layer(x.to("sim")).cpu(), expected)


def test_devices_do_not_mix_but_a_scalar_may_stay_on_the_cpu():
    with pytest.raises(RuntimeError, match="sim:0 and sim:1"):
        torch.ones(2, device="sim:0") + torch.ones(2, device="sim:1")
    assert (ones() * torch.tensor(3.0)).tolist() == [3, 3]
    with pytest.raises(TypeError, match="cpu"):
        ones().numpy()
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(2, device="sim:2")


@two_ranks
def test_the_backend_refuses_what_nccl_does():
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(2))
    with pytest.raises(ValueError, match="must be on a sim device"):
        dist.all_gather([ones(), torch.ones(2)], ones())
    with pytest.raises(ValueError, match="must be contiguous"):
        dist.all_reduce(ones(4)[::2])
    with pytest.raises(dist.DistBackendError, match="but backend constrained to"):
        dist.all_reduce(torch.ones(2, device=f"sim:{1 - dist.get_rank()}"))
    with pytest.raises(RuntimeError, match="does not support recvAnysource"):
        dist.recv(ones())


@two_ranks
def test_a_rank_that_does_not_bind_is_refused():
    torch.accelerator.set_device_index(0)  # Where a process starts.
    regroup()
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU detected : rank 0 and rank 1"):
        dist.all_reduce(torch.ones(2, device="sim"))


@two_ranks
def test_the_host_id_is_read_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_HOSTID", f"too late for rank {dist.get_rank()}")
        with pytest.raises(dist.DistBackendError, match="Duplicate GPU detected"):
            regroup(device_id=torch.device("sim:0"))


# Random numbers.


@pytest.mark.parametrize(
    "draw",
    [
        lambda device: torch.randn(64, device=device),
        lambda device: torch.randperm(64, device=device),
        lambda device: nn.functional.dropout(torch.ones(64, device=device)),
    ],
    ids=["randn", "randperm", "dropout"],
)
def test_each_device_has_a_generator_of_its_own(draw):
    torch.manual_seed(0)
    cpu_state, first = torch.get_rng_state(), draw("sim:0").tolist()
    state, second = torch.sim.get_rng_state(0), draw("sim:0").tolist()
    assert torch.equal(torch.get_rng_state(), cpu_state)
    assert first != second and first != draw("cpu").tolist()
    assert draw("sim:1").tolist() == first
    torch.sim.set_rng_state(state, 0)
    assert draw("sim:0").tolist() == second
    torch.manual_seed(0)
    assert draw("sim:0").tolist() == first


def test_a_generator_must_be_of_the_tensors_device():
    with pytest.raises(RuntimeError, match="Expected a 'sim' device type for generator"):
        torch.rand(2, device="sim", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="Expected a 'cpu' device type for generator"):
        torch.rand(2, generator=torch.Generator("sim"))
    with pytest.raises(RuntimeError, match="wrong size"):
        torch.sim.set_rng_state(torch.get_rng_state())
    torch.manual_seed(5)
    own = torch.rand(4, device="sim", generator=torch.Generator("sim").manual_seed(5))
    assert own.tolist() == torch.rand(4, device="sim").tolist()


# Queueing.

STARTS = {
    "all_reduce": lambda x: dist.all_reduce(x, async_op=True),
    "reduce_scatter": lambda x: dist.reduce_scatter_single(x, x.repeat(2), async_op=True),
    "send": lambda x: dist.irecv(x, 0) if dist.get_rank() else dist.isend(x, 1),
    "recv": lambda x: dist.isend(x, 0) if dist.get_rank() else dist.irecv(x, 1),
}


@two_ranks
@pytest.mark.parametrize("name", STARTS)
def test_waiting_returns_at_once_and_is_completed_tells_the_truth(name, tmp_path):
    x, release = ones(), hold_back_rank_1(tmp_path)
    work = STARTS[name](x)
    work.wait()
    assert dist.get_rank() == 1 or not work.is_completed()
    release()
    deadline = time.monotonic() + 20
    while not work.is_completed():
        assert time.monotonic() < deadline
    assert x.tolist() == [2 if "reduce" in name else 1] * 2


READS = {
    "item": lambda other: other[0].item(),
    "cpu": lambda other: other.cpu(),
    "nonzero": lambda other: other.nonzero(),
    "synchronize": lambda other: torch.accelerator.synchronize(),
    "barrier": lambda other: dist.barrier(),
}


@two_ranks
@pytest.mark.parametrize("name", READS)
def test_the_host_blocks_at_the_next_read_without_the_gil(name, tmp_path):
    x, other, release = ones(), ones(), hold_back_rank_1(tmp_path)
    dist.all_reduce(x)
    dist.all_reduce(x)
    other = other * 2
    threading.Timer(0.2, release).start()  # Its thread needs the GIL.
    READS[name](other)
    assert (tmp_path / "go").exists() and x.tolist() == [4, 4]


@two_ranks
def test_a_future_is_done_at_once_and_only_a_wait_holds_up_the_stream(tmp_path):
    x, other, release = ones(), ones(), hold_back_rank_1(tmp_path)
    work = dist.all_reduce(x, async_op=True)
    future = work.get_future()
    assert future.done() and other.tolist() == [1, 1]
    [result] = future.wait()
    threading.Timer(0.2, release).start()
    assert other.tolist() == [1, 1] and work.is_completed() and result.tolist() == [2, 2]


@two_ranks
def test_an_error_surfaces_at_the_read(tmp_path):
    group = dist.new_group(timeout=timedelta(seconds=2))
    x, release = ones(), hold_back_rank_1(tmp_path)
    dist.all_reduce(x, group=group)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            ones().tolist()
        release()


@two_ranks
def test_memory_may_be_reused_freed_or_dropped_while_work_is_queued(tmp_path):
    reused, freed, gathered = ones(), ones(), [ones(4) * 0, ones(4) * 0]
    threading.Timer(0.2, hold_back_rank_1(tmp_path)).start()
    dist.all_reduce(ones(), async_op=True)  # Nobody keeps its tensor, or waits.
    dist.all_gather_single(gathered[0], freed)
    dist.all_gather_single(gathered[1], reused)
    freed.untyped_storage().resize_(0)
    reused.fill_(7)
    assert [result.tolist() for result in gathered] == [[1] * 4] * 2


@two_ranks
def test_a_send_does_not_hold_up_reading_its_tensor_or_receiving_beside_it():
    halves, peer = (ones(4) * dist.get_rank()).chunk(2), 1 - dist.get_rank()
    sent = dist.isend(halves[0], peer)
    doubled = halves[0] * 2
    dist.irecv(halves[1], peer).wait()
    sent.wait()
    assert (doubled + halves[1]).tolist() == [2 * dist.get_rank() + peer] * 2


@two_ranks
def test_fsdp_trains_as_on_the_cpu():
    def losses(device, wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device)
        for module in (model[0], model[2], model):
            wrap(module)
        optimizer, x = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(8, 4).to(device)
        for _ in range(4):
            time.sleep(0.02 * dist.get_rank())
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.detach()

    sharded = torch.stack(list(losses(current_device(), fully_shard))).cpu()
    torch.testing.assert_close(sharded, torch.stack(list(losses("cpu", lambda module: None))))
