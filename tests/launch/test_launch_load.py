"""Many launches, callers, ranks and bytes. Each test has a small size and a slow, full one."""

import gc
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
import torch.distributed as dist

from everyrank import RankError, launch
from everyrank._launch import client
from everyrank._launch.output import relay
from everyrank._launch.output.bars import Bars


def sizes(name, small, full):
    return pytest.mark.parametrize(name, [small, pytest.param(full, marks=pytest.mark.slow)])


def sizes_by_method(name, small, full, spawned):
    """For tests whose full size would take too long, or too much memory, in new interpreters."""
    cases = [("spawn", spawned), pytest.param("fresh", spawned, marks=pytest.mark.slow)]
    if sys.platform == "linux":
        cases += [("fork", small), pytest.param("fork", full, marks=pytest.mark.slow)]
    return pytest.mark.parametrize(("start_method", name), cases, indirect=["start_method"])


@sizes_by_method("count", 10, 500, spawned=10)
def test_launches_leak_nothing(start_method, count, total, record_property):
    def run(count):
        for i in range(count):
            if i % 5 == 4:
                with pytest.raises(RankError):
                    launch(lambda: 1 / dist.get_rank())
            else:
                assert launch(total) == [3, 3]

    def held():
        gc.collect()
        handle = client.connect()
        both = psutil.Process(), psutil.Process(handle.process.pid)
        counts = [(each.num_fds(), each.num_threads(), each.children()) for each in both]
        return (counts, os.listdir(handle.root)), [each.memory_info().rss for each in both]

    run(5)
    before, first = held()
    run(count // 2)
    _, second = held()
    run(count - count // 2)
    after, third = held()
    assert after == before
    # A leak grows in both halves. A table that Python resizes once grows in only one.
    growth = [(b - a, c - b) for a, b, c in zip(first, second, third, strict=True)]
    record_property("growth", growth)
    assert all(min(halves) < 512 << 10 for halves in growth), growth


@sizes("callers", 3, 8)
def test_threads_launch_at_once(start_method, callers, tmp_path):
    def meet(job):
        (tmp_path / str(job)).touch()
        while len(os.listdir(tmp_path)) < callers:
            time.sleep(0.01)
        value = torch.tensor(job)
        dist.all_reduce(value)
        if job == 0:
            raise KeyError("this job alone")
        return value.item()

    size = 2 if start_method == "fork" else 1
    with ThreadPoolExecutor(callers) as pool:
        jobs = [pool.submit(launch, meet, j, world_size=size, timeout=300) for j in range(callers)]
    assert isinstance(jobs[0].exception(), RankError)
    assert [job.result() for job in jobs[1:]] == [[size * j] * size for j in range(1, callers)]


@pytest.mark.slow
def test_eight_processes_launch_at_once(python, tmp_path):
    script = """
import os, sys, time, torch
from everyrank import launch

def meet(folder, job):
    open(os.path.join(folder, job), "w").close()
    while len(os.listdir(folder)) < 8:
        time.sleep(0.1)
    value = torch.tensor(int(job))
    torch.distributed.all_reduce(value)
    return value.item()

print(launch(meet, sys.argv[1], os.environ["JOB"]))
"""
    runs = python("-c", script, tmp_path, each=[{"JOB": str(job)} for job in range(8)])
    assert [(run.stdout, run.stderr) for run in runs] == [
        (f"{[2 * j] * 2}\n", "") for j in range(8)
    ]


@sizes_by_method("world_size", 12, 64, spawned=8)
def test_many_ranks(start_method, world_size, total, capsys):
    def train(culprit):
        dist.barrier()
        if dist.get_rank() == culprit:
            os._exit(3)
        print(dist.get_rank())
        return total()

    assert launch(train, None, world_size=world_size) == [sum(range(world_size + 1))] * world_size
    assert sorted(map(int, capsys.readouterr().out.split())) == list(range(world_size))
    with pytest.raises(RankError, match=f"Rank 7 of {world_size} exited with code 3"):
        launch(train, 7, world_size=world_size)


@sizes("megabytes", 10, 500)
def test_a_large_argument_and_result(start_method, megabytes):
    data = torch.arange(megabytes * 10**6 // 4, dtype=torch.int32)
    results = launch(lambda data: data.add_(dist.get_rank()), data)
    assert all(torch.equal(result.sub_(rank), data) for rank, result in enumerate(results))


@sizes("lines", 30_000, 1_000_000)
def test_a_flood_arrives_whole_and_in_order(start_method, lines, monkeypatch, capsys):
    def text(rank):
        return (f"{rank} {i:>94} é\n" for i in range(lines))

    def flood():
        sys.stdout.writelines(text(dist.get_rank()))
        sys.stderr.write("é" * 2**20 + "\n")  # One line that is longer than a read.

    monkeypatch.setattr(relay, "HOLD_SECONDS", 600)
    launch(flood)
    out, err = capsys.readouterr()
    # Compared outside the assertion, or pytest would try to show the difference.
    same = out == "".join([*text(0), *text(1)]), err == ("é" * 2**20 + "\n") * 2
    assert same == (True, True)


def test_a_flood_does_not_hide_a_failure(start_method, capsys):
    def train():
        if dist.get_rank() == 0:
            os.write(1, b"flood\n" * 10**7 + b"the end\n")
        dist.barrier()
        if dist.get_rank() == 1:
            raise KeyError("the cause")
        time.sleep(600)

    with pytest.raises(RankError, match="the cause"):
        launch(train)
    out = capsys.readouterr().out
    assert out.count("bytes of rank 0's output left out]") == 1 and out[-8:] == "the end\n"


def test_a_line_that_is_half_written_is_not_split_by_another_ranks(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(relay, "HOLD_SECONDS", -1)
    (tmp_path / "1.out").write_text("other\n")
    output = relay.Relay(tmp_path, 2, "stdout", Bars())
    output.pump(())
    with (tmp_path / "0.out").open("a", buffering=1) as file:
        for piece in ("one\ntw", "o\n"):
            file.write(piece)
            output.pump(())
    assert capsys.readouterr().out == "one\nother\ntwo\n"
