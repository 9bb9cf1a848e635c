"""In a training loop with one planted fault, the true cause is named, and its advice cures it."""

import asyncio
import contextlib
import inspect
import multiprocessing
import os
import random
import tempfile
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from everyrank import DeadlockError, RankError, launch


class Net(nn.Module):
    def __init__(self, buffers=False):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2) if buffers else nn.Tanh())
        self.gate = nn.Linear(2, 2, bias=False)

    def forward(self, x, use_gate=True):
        return (self.gate(self.body(x)) if use_gate else self.body(x)).sum()


def report(value):
    if dist.is_initialized():
        dist.all_reduce(value)


def report_unless(quiet):
    if quiet:  # early return
        return
    dist.barrier()


def anywhere(flag):
    votes = torch.tensor(int(flag))
    dist.all_reduce(votes)
    return bool(votes)


def train(fault, culprit, when, kind, accumulate, cured):
    """Each fault is marked by a comment, on the line that the explanation must quote."""
    chosen = dist.get_rank() == culprit
    if kind == "fsdp":
        model = fully_shard(Net())
    else:
        unused = cured and fault == "unused"
        model = DistributedDataParallel(Net(kind == "buffers"), find_unused_parameters=unused)
    batches = torch.randn(5 - (fault == "uneven" and chosen and not cured), 4, 2)
    for step, batch in enumerate(batches):  # uneven
        now = chosen and step == when
        planted = {fault: anywhere(now) if cured else now}.get
        for _ in range(accumulate - 1):
            with contextlib.nullcontext() if kind == "fsdp" else model.no_sync():
                model(batch).backward()
        loss = model(batch, use_gate=not (fault == "unused" and now))
        try:
            if planted("caught"):
                raise torch.OutOfMemoryError
            loss.backward()
        except torch.OutOfMemoryError:  # caught
            model.zero_grad()
        report(loss.detach())
        if planted("barrier"):  # barrier
            dist.barrier()
        if planted("metric"):  # metric
            report(torch.ones(3))
        if planted("alike"):  # alike
            report(torch.ones(()))
        if fault == "early return":
            report_unless(not planted(fault))
        report(torch.ones(()))
    dist.barrier()


def explained(program, *args, world_size=2):
    with pytest.raises(DeadlockError) as caught:
        launch(program, *args, world_size=world_size, device="cpu", timeout=60)
    text = " ".join(str(caught.value).split())
    assert "Likely cause" in text, text
    return text, text.partition("Likely cause")[2], caught.value.culprits


def line_marked(mark):
    lines = inspect.getsource(inspect.getmodule(train)).splitlines()
    return next(number for number, text in enumerate(lines, 1) if text.endswith(f"  # {mark}"))


FAULTS = ["barrier", "metric", "alike", "early return", "caught", "unused"]
SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_planted_rank_and_line_are_blamed(fault, seed):
    rng = random.Random(f"{fault} {seed}")
    size, kinds = rng.randint(2, 3), ["plain", "buffers", *["fsdp"] * (fault != "unused")]
    culprit = rng.randrange(size)
    plan = fault, culprit, rng.randint(2, 3), rng.choice(kinds), rng.randint(1, 2)
    text, cause, culprits = explained(train, *plan, False, world_size=size)
    assert culprits == (culprit,) and "Join" not in cause, text
    if fault == "unused":
        assert "gate.weight" in cause and "find_unused_parameters=True" in cause, text
    else:
        assert f"line {line_marked(fault)})" in cause and "is_initialized" not in cause, text
    launch(train, *plan, True, world_size=size, device="cpu", timeout=60)


@pytest.mark.parametrize("kind", ["plain", "buffers", "fsdp"])
@pytest.mark.parametrize("step", [0, 1, 2])
def test_a_skipped_backward_pass_is_named_before_the_steps_have_a_pattern(step, kind):
    text, cause, culprits = explained(train, "caught", 1, step, kind, 1, False)
    assert culprits == (1,) and "is_initialized" not in cause, text
    assert "rank 1 skipped" in cause and f"line {line_marked('caught')})" in cause, text


def test_an_extra_call_ahead_of_the_first_try_is_not_put_down_to_an_exception():
    def program():
        if dist.get_rank() == 1:  # ahead
            dist.barrier()
        try:
            dist.all_reduce(torch.ones(1))
        except torch.OutOfMemoryError:
            torch.ones(1)

    text, cause, culprits = explained(program)
    assert culprits == (1,) and f"line {line_marked('ahead')})" in cause, text
    assert "except" not in cause, text


@pytest.mark.parametrize("kind", ["plain", "buffers", "fsdp"])
def test_a_shorter_loop_is_named(kind):
    text, cause, _ = explained(train, "uneven", 1, 0, kind, 1, False)
    assert "rank 1 made the call" in cause and f"line {line_marked('uneven')})" in cause, text
    assert ("Join" in cause) == (kind != "fsdp")


def test_join_cures_uneven_batches():
    def program():
        model = DistributedDataParallel(Net(buffers=True))
        with Join([model]):
            for batch in torch.randn(3 + dist.get_rank(), 4, 2):
                model(batch).backward()

    launch(program, device="cpu", timeout=60)


def saves_on_one_rank(folder):
    def save(model):
        dcp.save(model.state_dict(), checkpoint_id=folder)

    model, leader = DistributedDataParallel(Net()), dist.get_rank() == 0
    for batch in torch.randn(3, 4, 2):
        model(batch).backward()
        if leader:
            save(model)


def consolidates_on_one_rank(_):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(Net())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
    for batch in torch.randn(3, 4, 2):
        model(batch).backward()
        optimizer.step()
        if os.environ["LOCAL_RANK"] == "0":
            optimizer.consolidate_state_dict()


def races_a_saving_thread(folder):
    dist.barrier()
    if dist.get_rank() == 1:  # Its thread starts late, as it may on a busy machine.
        real = dcp.state_dict_saver.save
        dcp.state_dict_saver.save = lambda *args, **options: time.sleep(2) or real(*args, **options)
    dcp.async_save({"x": torch.ones(1)}, checkpoint_id=folder)
    time.sleep(1)
    dist.barrier()


def recomputes_in_another_order(_):
    def exchange(x):
        dist.all_to_all_single(torch.empty(x.shape), x.detach())
        return x.sin()

    outputs = [
        checkpoint(exchange, torch.ones(size, requires_grad=True), use_reentrant=False)
        for size in (2, 4)
    ]
    for output in outputs[:: 1 - 2 * dist.get_rank()]:
        output.sum().backward()


def runs_other_units(_):
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(fully_shard(nn.Linear(2, 2)) for _ in range(2))

        def forward(self, x):
            return self.experts[dist.get_rank()](x)

    model = fully_shard(Routed())
    model(torch.ones(2))


def drops_handles(_):
    for _ in range(3):
        dist.isend(torch.ones(1), 1) if dist.get_rank() == 0 else dist.recv(torch.ones(1), 0)


def destroys_with_a_collective_open(_):
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1), async_op=True)
        dist.destroy_process_group()
    else:
        dist.recv(torch.ones(1), 0)


def waits_for_an_empty_result(_):
    if dist.get_rank() == 0:
        empty = functional.all_to_all_single(torch.ones(2), [0, 0], [0, 2], dist.group.WORLD)
        functional.wait_tensor(empty)
    dist.recv(torch.ones(1), 1 - dist.get_rank())


@pytest.mark.parametrize(
    ("program", "phrases"),
    [
        (saves_on_one_rank, ["depends on `if leader`", "called from", ": save(model)"]),
        (consolidates_on_one_rank, ["depends on `if os.environ['LOCAL_RANK'] == '0'`"]),
        (races_a_saving_thread, ["two threads use one group", "in another thread"]),
        (recomputes_in_another_order, ["backward pass in another order"]),
        (runs_other_units, ["different FSDP units", "for experts.0", "for experts.1"]),
        (drops_handles, ["rank 0 dropped the handle of its isend"]),
        (destroys_with_a_collective_open, ["Rank 0 waits in all_reduce", "destroy_process_group"]),
        (waits_for_an_empty_result, ["Rank 0 waits in all_to_all"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_cause_is_named(program, phrases, tmp_path):
    text, cause, _ = explained(program, tmp_path)
    assert [phrase for phrase in phrases if phrase not in text] == [] and "Join" not in cause, text


@pytest.mark.parametrize("step_without", [0, 2])
def test_a_rank_with_no_image_is_told_to_run_the_tower_on_a_dummy(step_without):
    class Model(nn.Module):
        def __init__(self, cured):
            super().__init__()
            self.tower, self.text, self.cured = nn.Linear(4, 4), nn.Linear(4, 2), cured

        def forward(self, x, image):
            if image is not None:
                x = x + self.tower(image)
            elif self.cured:
                x = x + self.tower(torch.zeros(4)) * 0
            return self.text(x) * 2

    def train(cured):
        model = Model(cured)
        for module in (model.tower, model.text, model):
            fully_shard(module)
        for step in range(3):
            image = None if (step, dist.get_rank()) == (step_without, 1) else torch.ones(4)
            model(torch.ones(4), image).sum().backward()

    with pytest.raises(DeadlockError) as caught:
        launch(train, False, device="cpu", timeout=60)
    text = " ".join(str(caught.value).split())
    assert "`if image is not None`" in text and "dummy input, and add the output times zero" in text
    launch(train, True, device="cpu", timeout=60)


def test_a_tensor_with_gaps_is_refused_and_other_layouts_still_run():
    def dense():
        table = torch.arange(6.0).view(2, 3)
        dist.all_reduce(table.T)
        dist.all_reduce(table[1])
        dist.all_gather(columns := [torch.empty(2) for _ in range(2)], table[:, 0])
        return columns[1].tolist()

    assert launch(dense, device="cpu") == [[0, 12]] * 2
    with pytest.raises(RankError, match=r"all_reduce is not contiguous.*\.contiguous\(\)"):
        launch(lambda: dist.all_reduce(torch.ones(2, 3)[:, 0]), device="cpu")


def test_a_list_that_repeats_one_tensor_is_refused_and_parts_of_one_are_not():
    def gather(make):
        dist.all_gather(slots := make(), torch.tensor([dist.get_rank() + 1.0]))
        return torch.cat(slots).tolist()

    assert launch(gather, lambda: list(torch.zeros(2).chunk(2)), device="cpu") == [[1, 2]] * 2
    with pytest.raises(RankError, match="given to all_gather share their storage"):
        launch(gather, lambda: [torch.zeros(1)] * 2, device="cpu")


def regroup(folder, order):
    rank = dist.get_rank()
    dist.barrier()
    dist.destroy_process_group()
    if rank in order:
        place = {"rank": order.index(rank), "world_size": len(order)}
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", **place)
        dist.all_reduce(torch.ones(1))
        dist.barrier()


def sends_from_an_event_loop(*_):
    if dist.get_rank() == 1:
        loop = asyncio.new_event_loop()
        loop.call_later(2, dist.send, torch.ones(1), 0)
        threading.Thread(target=loop.run_forever, daemon=True).start()
        dist.recv(torch.ones(1), 0)
    elif dist.get_rank() == 0:
        dist.recv(torch.ones(1), 1)
        dist.send(torch.ones(1), 1)


def sends_from_a_process_pool(*_):
    if (rank := dist.get_rank()) == 1:
        with multiprocessing.Pool(1) as pool:
            pool.apply_async(time.sleep, [2], callback=lambda _: dist.send(torch.ones(1), 0))
            dist.recv(torch.ones(1), 0)
    elif rank == 0:
        dist.recv(torch.ones(1), 1)
        dist.send(torch.ones(1), 1)


def lets_its_groups_timeout_expire(*_):
    group = dist.new_group(timeout=timedelta(seconds=3))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="Timed out"):
            dist.barrier(group)
    dist.barrier()


def calls_the_roll(*_):
    group = dist.new_group()
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError):
            dist.monitored_barrier(group, timeout=timedelta(seconds=2))
    dist.barrier()


@pytest.mark.parametrize(
    ("program", "order"),
    [
        (regroup, [0, 2]),
        (regroup, [0, 2, 1]),
        (sends_from_an_event_loop, None),
        (sends_from_a_process_pool, None),
        (lets_its_groups_timeout_expire, None),
        (calls_the_roll, None),
    ],
)
def test_a_correct_program_is_not_accused(program, order):
    with tempfile.TemporaryDirectory() as folder:
        assert launch(program, folder, order, world_size=3, device="cpu", timeout=60) == [None] * 3
