"""What samples of real ranks find."""

import contextlib
import inspect
import os
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from everyrank import launch, record
from everyrank._trace import hooks, sampler
from everyrank._trace.activity import Scheduler, position
from everyrank._trace.call_log import CallLog
from everyrank._trace.time_use import Spot

pytestmark = pytest.mark.usefixtures("plain_environment")


def pause(seconds):
    time.sleep(seconds)


class Samples:
    def __init__(self, get):
        self.get = get

    def __len__(self):
        return 30

    def __getitem__(self, index):
        return self.get()


def train(fault):
    rank, load = dist.get_rank(), 0.05 * (fault == "input")
    model = DistributedDataParallel(nn.Linear(4, 4))
    large = torch.zeros(10_000_000 if fault == "communication" else 1)
    for step, x in enumerate(DataLoader(Samples(lambda: pause(load) or torch.ones(4)))):
        late = {"straggler": rank == 1, "turns": rank == step % 2, None: True}.get(fault)
        pause(0.05 if late else 0)
        if fault is None and rank == 0 and step == 0:
            pause(1)
        model(x).sum().backward()
        for _ in range(2 * (fault == "communication")):
            dist.all_reduce(large)
    if fault is None and rank == 0:
        pause(1)
    dist.barrier()


def summary_of(fault):
    with record() as timeline:
        launch(train, fault)
    return " ".join(timeline.summary().split())


PAUSE = f"test_sampler.py, line {inspect.getsourcelines(pause)[1] + 1}, in pause time.sleep("


def test_a_straggler_is_found_though_ddp_waits_where_no_hook_sees_it():
    summary = summary_of("straggler")
    assert "Verdict: a straggler, rank 1." in summary and PAUSE in summary


def test_a_slow_dataset_is_the_input():
    summary = summary_of("input")
    assert "Verdict: the input. " in summary and PAUSE in summary


def test_large_collectives_are_exposed_communication():
    summary = summary_of("communication")
    assert "Verdict: exposed communication." in summary and "dist.all_reduce(large)" in summary


def test_ranks_that_are_late_in_turn_are_not_exposed_communication():
    assert "Verdict: ranks take turns at being late." in summary_of("turns")


def test_a_slow_first_step_and_a_slow_ending_leave_a_job_balanced():
    assert "Verdict: balanced." in summary_of(None)


def test_each_launch_has_its_own_summary():
    with record() as timeline:
        assert "Nothing has been recorded" in timeline.summary()
        launch(dist.barrier)
        launch(dist.barrier)
    assert timeline.summary().count("too short to tell") == 2


def test_what_counts_as_input():
    def fetching(communicating=()):
        return position(sys._getframe(), communicating).fetching

    def batches(communicating=()):
        yield fetching(communicating)

    class Model(nn.Module):
        def forward(self):
            return next(batches())

    assert next(batches()) and Samples(fetching)[0] and not fetching()
    assert not next(batches({(__file__, sys._getframe().f_lineno)}))
    assert not Model()() and not all(fetching() for _ in "x")
    with contextlib.contextmanager(batches)() as in_a_context_manager:
        assert not in_a_context_manager


def test_memory_is_bounded_however_many_lines_and_operations_there_are():
    def program():
        flights, tally = sampler._Flights(), sampler._Tally()
        for number in range(300):
            dist.barrier()
            flights.pick([hooks.call_log.latest[-1]], number)
        for line in range(5000):
            tally.note(Spot("work", line=line), 1.0)
        return set(flights.picked), len(flights.between(-1, 300)), tally.spots

    (picked, timed, spots), (others, *_) = launch(program)
    assert picked == others and len(picked) == timed == 128
    assert len(spots) <= 1001 and sum(spots.values()) == 5000


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="only Linux tells this")
def test_a_rank_that_shares_a_processor_is_seen_to_be_starved():
    def program():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        dist.barrier()
        scheduler, start = Scheduler(), time.process_time()
        while time.process_time() - start < 0.2:
            pass
        return scheduler.advance(1.0)

    assert max(launch(program)) > 0


def test_an_error_in_the_sampler_ends_it_silently(monkeypatch):
    failed, errors = threading.Event(), []
    monkeypatch.setattr(threading, "excepthook", errors.append)
    monkeypatch.setattr(sampler, "position", lambda *_: (failed.set(), 1 / 0))
    broken = sampler.Sampler(CallLog(0, 1))
    assert failed.wait(60)
    broken.stop()
    assert errors == [] and broken.time_use().samples == 0
