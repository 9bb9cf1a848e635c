"""Correct programs are never accused, however slow or strange."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel

from everyrank import launch
from everyrank._trace import sites

LONG = 1.6  # longer than the explainer takes to decide


def finishes(program, *args, world_size=2):
    def run():
        program(dist.get_rank(), *args)
        return "finished"

    return launch(run, world_size=world_size, device="cpu") == ["finished"] * world_size


def slow_in_three_ways(rank, first, seconds):
    """Each pair of ranks has one that waits and one that is slow."""
    pair, _ = dist.new_subgroups(2)
    x = torch.ones(1)
    peer = rank ^ 1

    def compute():
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            torch.ones(64, 64) @ torch.ones(64, 64)

    def send_later():
        time.sleep(seconds)
        dist.send(x, peer)

    def stop_for_a_while():
        wake = f"import os, time; time.sleep({seconds}); os.kill({os.getpid()}, {signal.SIGCONT:d})"
        with subprocess.Popen([sys.executable, "-c", wake]):
            os.kill(os.getpid(), signal.SIGSTOP)

    delays = [lambda: time.sleep(seconds), compute, stop_for_a_while]
    threads = [
        threading.Thread(target=send_later, daemon=True).start,
        threading.Timer(seconds, dist.send, (x, peer)).start,
        lambda: ThreadPoolExecutor().submit(send_later),
    ]
    way = first + rank // 2
    if way < 3:
        if rank % 2:
            delays[way]()
        dist.barrier(pair)
    elif rank % 2:  # Both main threads receive first, but another thread is about to send.
        threads[way - 3]()
        dist.recv(torch.ones(1), peer)
    else:
        dist.recv(x, peer)
        dist.send(x, peer)


@pytest.mark.parametrize("seconds", [LONG, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.parametrize("first", [0, 3], ids=["ranks", "threads"])
def test_slow_ranks_and_threads(first, seconds):
    # Apart, since a verdict on the threads would wait for the slow ranks, and then be moot.
    assert finishes(slow_in_three_ways, first, seconds, world_size=6)


def test_a_backward_pass_that_sleeps_while_a_collective_is_open():
    def program(rank):
        other = dist.new_group()
        if rank == 0:
            work = dist.all_reduce(torch.ones(1), async_op=True)
            y = torch.ones(1, requires_grad=True) * 2
            y.register_hook(lambda _: time.sleep(LONG))
            y.backward()
            dist.barrier(other)
            work.wait()
        else:
            dist.barrier(other)
            dist.all_reduce(torch.ones(1))

    assert finishes(program)


def test_a_backward_pass_that_computes_in_cpp_while_a_collective_is_open():
    def program(rank):
        other = dist.new_group()
        if rank == 1:
            dist.barrier(other)
            dist.all_reduce(torch.ones(1))
            return
        weight = torch.eye(512, requires_grad=True)
        y, end = weight, time.process_time() + LONG / 2  # Backward takes twice as long.
        while time.process_time() < end:
            y = y @ weight
        work = dist.all_reduce(torch.ones(1), async_op=True)
        y.sum().backward()
        dist.barrier(other)
        work.wait()

    assert finishes(program)


@pytest.mark.slow
def test_a_long_transfer():
    def program(rank):
        x = torch.ones(500_000_000)
        dist.all_reduce(x)
        (dist.recv if rank else dist.send)(x, 1 - rank)
        assert x[-1] == 2

    assert finishes(program)


def test_unusual_but_correct_calls():
    def program(rank):
        x = torch.ones(1)
        # Messages from any rank, of unlike sizes, mixed with one from a named rank.
        if rank == 0:
            assert {dist.recv(torch.ones(9)) for _ in range(2)} == {1, 2}
        else:
            dist.send(torch.ones(rank), 0)
        dist.barrier()
        if rank < 2:
            (dist.send if rank else dist.recv)(torch.ones(5), 1 - rank)
        # A call that the backend rejects, on each rank in its own time.
        time.sleep(0.05 * rank)
        with pytest.raises(RuntimeError):
            dist.all_gather(list(torch.ones(3, 2)), x)
        dist.all_reduce(torch.eye(3)[rank].to_sparse())
        dist.all_reduce(torch.ones(2, dtype=torch.complex64))
        dist.all_reduce(torch.ones(0))
        dist.all_to_all_single(torch.ones(3 * rank, 2), torch.ones(3, 2), [rank] * 3, [0, 1, 2])
        for work in [dist.all_reduce(x, async_op=True) for _ in range(300)]:
            work.wait()
        if rank < 2:
            dist.barrier(dist.new_group([0, 1], use_local_synchronization=True))
        model = DistributedDataParallel(nn.Linear(1, 1))
        with Join([model]):
            for _ in range(rank + 1):
                model(torch.ones(1)).backward()

    assert finishes(program, world_size=3)


def test_a_wait_that_the_reader_lets_time_out():
    def program(rank):
        group = dist.new_group()
        with contextlib.suppress(RuntimeError):
            dist.irecv(torch.ones(1), 1 - rank, group).wait(timedelta(seconds=1))
        dist.barrier()

    assert finishes(program)


def test_a_fake_group_and_compiled_code():
    def program(rank):
        from torch.testing._internal.distributed.fake_pg import FakeStore

        def total(x):
            return functional.all_reduce(x, "sum", dist.group.WORLD) + 1

        def broken_in_two(x):
            dist.barrier()
            return x + 1

        # Only one rank compiles, so a dry run that was counted would put the two out of step.
        summed = torch.compile(total, backend="aot_eager", fullgraph=True) if rank else total
        assert summed(torch.ones(1)) == 3
        assert torch.compile(broken_in_two, backend="eager")(torch.ones(1)) == 2
        dist.destroy_process_group()
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=2)
        dist.all_reduce(torch.ones(1 + rank), group=dist.new_group([rank]))
        dist.all_reduce(torch.ones(1 + rank))

    assert finishes(program)


def test_a_scalar_sent_to_a_vector_of_one():
    def program(rank):
        if rank == 0:
            dist.send(torch.tensor(7.0), 1)
        else:
            dist.recv(box := torch.zeros(1), 0)
            assert box == 7

    assert finishes(program)


def test_a_look_at_a_rank_keeps_none_of_its_tensors_alive():
    def step():
        activation = torch.ones(1)
        time.sleep(0.5)  # The explainer looks ten times a second.
        return weakref.ref(activation)

    def program(rank):
        gc.disable()
        tensor = step()
        time.sleep(0.2)
        assert tensor() is None

    assert finishes(program, world_size=1)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="it collects only between instructions")
def test_no_garbage_is_collected_while_another_threads_stack_is_read():
    def collections():
        before = gc.get_stats()[0]["collections"]
        kept = [[] for _ in range(10_000)]
        return kept and gc.get_stats()[0]["collections"] - before

    with sites.other_threads():
        assert collections() == 0
    assert collections() > 0
