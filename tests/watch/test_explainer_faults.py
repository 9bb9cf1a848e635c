"""Each kind of hang or mismatch is explained, in the reader's terms."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from everyrank import DeadlockError, launch
from everyrank._launch import client

CASES = {}


def case(*expected, world_size=2):
    def register(program):
        CASES[program.__name__] = program, world_size, expected
        return program

    return register


def explanation(program, world_size=2, **options):
    with pytest.raises(DeadlockError) as caught:
        launch(program, world_size=world_size, device="cpu", **{"timeout": 60} | options)
    return " ".join(str(caught.value).split()), caught.value


@case(
    "Rank 0 waits in all_reduce of float32[4] on the default group: test_explainer_faults.py, line",
    ": dist.all_reduce(metric)",
    "Ranks 1 to 3 have returned",
    "in collective 2 on the default group",
    "depends on `if rank == 0`",
    world_size=4,
)
def only_rank_0(rank):
    metric = torch.ones(4)
    dist.barrier()
    if rank == 0:
        dist.all_reduce(metric)


@case("rank 0: barrier", "rank 1: all_reduce of float32[1]", "in a different order")
def another_order(rank):
    for call in [dist.barrier, lambda: dist.all_reduce(torch.ones(1))][:: 1 - 2 * rank]:
        call()


@case("Rank 1 has returned", "in collective 3", "returned early")
def early_return(rank):
    for _ in range(3 - rank):
        dist.barrier()


@case("Rank 0 waits in recv of float32[2] from rank 1", "each rank receives first")
def both_receive(rank):
    dist.recv(torch.ones(2), 1 - rank)


@case("rank 2 waits for rank 0, in message 1", "each rank sends first", world_size=3)
def all_send(rank):
    dist.send(torch.ones(2), (rank + 1) % 3)


@case("with tag 1", "different tags")
def other_tags(rank):
    (dist.recv if rank else dist.send)(torch.ones(2), 1 - rank, tag=rank)


@case("from any rank", "all that could send one have returned", world_size=3)
def nobody_sends_a_second(rank):
    for _ in range([2, 1, 0][rank]):
        dist.recv(torch.ones(1)) if rank == 0 else dist.send(torch.ones(1), 0)


@case("Rank 0 has returned", "issued by DDP's backward pass", ".backward()", "Join")
def uneven_batches(rank):
    model = DistributedDataParallel(nn.Linear(2, 2))
    for _ in range(5 + rank):
        model(torch.ones(2)).sum().backward()


@case("Rank 0 waits in all_reduce", "issued by DDP's backward pass", "rank 0 waits for rank 1")
def ddp_waits_in_cpp_beside_idle_threads(rank):
    model = DistributedDataParallel(nn.Linear(2, 2))
    pool = ThreadPoolExecutor()
    pool.submit(int).result()
    processes = multiprocessing.Pool(1), ProcessPoolExecutor(1)
    processes[0].apply(int), processes[1].submit(int).result()
    for batch in DataLoader([torch.ones(2)] * 8, num_workers=1):
        if rank:
            dist.recv(batch, 0)
        model(batch).sum().backward()


@case("Rank 0 waits in broadcast", "to share buffers", "Rank 1 waits in barrier", "ddp.module")
def validating_alone(rank):
    model = DistributedDataParallel(nn.BatchNorm1d(2))
    for _ in range(2):
        model(torch.randn(3, 2)).sum().backward()
    if rank == 0:
        with torch.no_grad():
            model.eval()(torch.randn(3, 2))
    dist.barrier()


@case("call 1 of new_group", "rank 2: returned without", "must make every group", world_size=3)
def group_made_by_members(rank):
    if rank < 2:
        dist.barrier(dist.new_group([0, 1]))


@case("ranks 0 and 1: new_group([0, 1])", "ranks 2 and 3: new_group([2, 3])", world_size=4)
def each_makes_its_own_group(rank):
    dist.new_group([0, 1] if rank < 2 else [2, 3])


@case("Rank 0 waits in new_group([0, 1])", "Rank 1 waits in barrier", "must make every group")
def group_made_by_one(rank):
    if rank == 0:
        dist.new_group([0, 1])
    dist.barrier()


@case("on group 1 (ranks 0 and 1)", "on group 2", "Rank 2 is running", "orders", world_size=3)
def groups_crossed_while_another_rank_works(rank):
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    time.sleep(600) if rank == 2 else dist.barrier(groups[rank])


@case("async_op=True)", "now at test_explainer_faults.py", ": work.wait()")
def async_handle(rank):
    if rank:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        work.wait()
    dist.recv(torch.ones(1), 1 - rank)


@case("Rank 1 waits in all_reduce", "rank 0 waits for rank 1")
def future(rank):
    if rank:
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
    dist.recv(torch.ones(1), 1 - rank)


@case("Rank 1 waits in reduce_scatter of float32[2]", "rank 0 waits for rank 1")
def functional_collective(rank):
    if rank:
        functional.reduce_scatter_single(torch.ones(2), "sum", 0, dist.group.WORLD).wait()
    dist.recv(torch.ones(1), 1 - rank)


@case("Every rank has returned, but", "rank 1: send of float32[1] to rank 0")
def never_waited_for(rank):
    if rank:
        dist.isend(torch.ones(1), 0)


@case("Rank 0 waits in recv", "each rank receives first")
def stuck_in_a_joined_thread(rank):
    thread = threading.Thread(target=dist.recv, args=(torch.ones(1), 1 - rank))
    thread.start()
    thread.join()


@case("Rank 1 waits in gather", "Rank 0 has returned", "caught it and went on")
def error_swallowed_on_one_rank(rank):
    with contextlib.suppress(RuntimeError):
        dist.gather(torch.ones(1), None if rank else list(torch.ones(2, 2)), 0)


def sharded():
    from torch.distributed.fsdp import fully_shard

    return fully_shard(nn.Sequential(nn.Linear(4, 4), nn.Tanh()))


@case("Rank 1 waits in all_gather", "issued by FSDP", "different passes")
def uneven_fsdp(rank):
    model = sharded()
    for _ in range(1 + rank):
        model(torch.ones(1, 4)).sum().backward()


@case("Rank 0 waits in all_gather", "asked for a full state dict")
def full_state_dict_on_rank_0(rank):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    model = sharded()
    if rank == 0:
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    dist.barrier()


@case("issued by DTensor", "full_tensor()")
def full_tensor_on_rank_0(rank):
    weight = sharded()[0].weight
    if rank == 0:
        weight.full_tensor()


@case("rank 0: broadcast_object_list from rank 0", "rank 1: all_gather_object")
def object_collectives(rank):
    dist.all_gather_object([0, 0], 1) if rank else dist.broadcast_object_list([1], 0)


@case("lists of objects differ in length")
def object_lists(rank):
    dist.broadcast_object_list([0] * (rank + 1), 0)


@case("may have begun earlier: collective 1 paired")
def skipped_call_pairs_wrongly(rank):
    if rank == 0:
        dist.all_reduce(torch.zeros(1))
    for _ in range(1):
        dist.all_reduce(torch.ones(1))
    dist.barrier()


@case("rank 0: all_reduce of float32[4]", "rank 1: all_reduce of float32[8]", "shapes differ")
def would_abort(rank):
    dist.all_reduce(torch.ones(4 + 4 * rank))


@case("float32[2, 3]", "float32[3, 2]", "shapes differ")
def equal_bytes_in_another_shape(rank):
    dist.all_reduce(torch.ones(2 + rank, 3 - rank))


@case("float32[4]", "int32[4]", "dtypes differ")
def equal_bytes_in_another_dtype(rank):
    dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][rank]))


@case("rank 0: broadcast of float32[2, 3] (stored with", "order [1, 0]", "the layouts differ")
def transposed_on_one_rank(rank):
    dist.broadcast(torch.ones(2, 3) if rank else torch.ones(3, 2).T, 0)


@case("all_reduce (MAX)", "different reduce operations")
def another_reduction(rank):
    dist.all_reduce(torch.ones(4), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])


@case("from rank 1", "from rank 2", "different sources", world_size=3)
def another_source_in_a_subgroup(rank):
    pair = dist.new_group([1, 2])
    if rank:
        dist.broadcast(torch.ones(1), rank, pair)


@case("send of float32[8] to rank 1", "recv of float32[4] from rank 0", "shapes differ")
def message_too_long(rank):
    (dist.recv if rank else dist.send)(torch.ones(8 - 4 * rank), 1 - rank)


@case("sending 3 elements to rank 1", "expecting 2 elements from rank 0", "split sizes")
def uneven_all_to_all(rank):
    # Each rank's share for itself is right: Gloo would refuse a wrong one before the peer arrives.
    dist.all_to_all_single(torch.ones(4), torch.ones(5 - rank), [2, 2], [2, 3 - rank])


@pytest.mark.parametrize("name", CASES)
def test_the_fault_is_explained(name):
    program, world_size, expected = CASES[name]
    text, error = explanation(lambda: program(dist.get_rank()), world_size)
    assert not isinstance(error, TimeoutError), text
    assert [part for part in expected if part not in text] == [], text


def test_a_timeout_shows_where_each_rank_was():
    def program():
        if dist.get_rank() == 1:
            time.sleep(600)
        if dist.get_rank() == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        dist.barrier()

    launch(int, device="cpu")  # The timeout would include the start of a server.
    text, error = explanation(program, 3, timeout=2)
    assert isinstance(error, TimeoutError)
    assert "Rank 0 waits in barrier" in text
    assert "Rank 1 is running" in text and ": time.sleep(600)" in text
    assert "Rank 2 gave no answer" in text


def test_without_the_explainer_pytorchs_own_behaviour_shows():
    def program():
        x = torch.ones(2 + dist.get_rank(), 3 - dist.get_rank())
        dist.all_reduce(x)
        return x.sum().item()

    assert launch(program, device="cpu", explain=False) == [12, 12]


def test_fresh_interpreters_compare_their_calls_too(monkeypatch):
    monkeypatch.setenv("EVERYRANK_START_METHOD", "spawn")
    monkeypatch.setattr(client, "_client", None)

    def program():
        dist.all_reduce(torch.ones(1))
        dist.all_reduce(torch.ones(4 + 4 * dist.get_rank()))

    assert "in collective 2 on the default group" in explanation(program)[0]


@pytest.mark.slow
def test_64_ranks_are_summed_up_in_a_few_lines():
    text, _ = explanation(lambda: dist.get_rank() != 40 and dist.barrier(), 64)
    assert "Ranks 0 to 39 and 41 to 63 wait in barrier" in text
    assert "Rank 40 has returned" in text
