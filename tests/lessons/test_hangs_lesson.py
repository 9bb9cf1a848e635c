"""What the lesson on hangs says, but doesn't run: an abort would write to its notebook's stderr."""

import os
import shutil
import subprocess
import sys
import sysconfig
import time

import pytest
import torch
import torch.distributed as dist

from everyrank import DeadlockError, RankError, launch
from everyrank._base.lessons import ROOT, find_lesson

pytestmark = pytest.mark.usefixtures("plain_environment")


def exchange(fixed):
    rate, count = torch.tensor([0.5 * (dist.get_rank() == 0)]), torch.ones(1)
    if fixed or dist.get_rank() == 0:
        dist.broadcast(rate, src=0)
        dist.all_reduce(count)
    else:
        dist.all_reduce(count)
        dist.broadcast(rate, src=0)
    return [rate.item(), count.item()]


def collect(fixed):
    names = [None, None]
    if dist.get_rank() == 0:
        dist.gather_object("zero", names, dst=0)
    elif fixed:
        dist.gather_object("one", None, dst=0)
    else:
        dist.all_gather_object(names, "one")
    return names


def neighbours(fixed):
    sums = []
    for pair in ([0, 1], [1, 2]):
        if fixed or dist.get_rank() in pair:
            group = dist.new_group(pair)
        if dist.get_rank() in pair:
            total = torch.tensor([dist.get_rank()])
            dist.all_reduce(total, group=group)
            sums.append(int(total))
    return sums


def add_tables(fixed):
    table = torch.ones((2, 3) if fixed or dist.get_rank() == 0 else (3, 2))
    dist.all_reduce(table)
    return table.sum().item()


@pytest.mark.parametrize(
    ("program", "phrases", "results"),
    [
        (exchange, ["broadcast", "all_reduce", "in a different order"], [[0.5, 2.0]] * 2),
        (
            collect,
            ["collective 2", "rank 0: gather_object", "rank 1: all_gather_object"],
            [["zero", "one"], [None, None]],
        ),
        (neighbours, ["new_group was called on some ranks only"], [[1], [1, 3], [3]]),
        (add_tables, ["float32[2, 3]", "float32[3, 2]"], [12, 12]),
    ],
)
def test_a_fault_is_explained_and_its_repair_works(program, phrases, results):
    with pytest.raises(DeadlockError) as caught:
        launch(program, False, world_size=len(results))
    text = " ".join(str(caught.value).split())
    assert all(phrase in text for phrase in phrases), text
    assert launch(program, True, world_size=len(results)) == results


def test_a_slow_rank_is_left_alone_until_the_timeout():
    def slow_loader(seconds):
        time.sleep(seconds * dist.get_rank())
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    assert launch(slow_loader, 2) == [2, 2]
    with pytest.raises(DeadlockError, match="did not finish within its timeout"):
        launch(slow_loader, 3600, timeout=3)


def test_gloo_aborts_with_the_words_that_are_quoted(tmp_path):
    def count_labels():
        with open(tmp_path / f"{dist.get_rank()}.log", "w") as log:
            os.dup2(log.fileno(), 2)
        dist.all_reduce(torch.tensor([[0, 3, 3], [0, 1, 7]])[dist.get_rank()].bincount())

    with pytest.raises(RankError) as caught:
        launch(count_labels, explain=False)
    assert caught.value.raised is None
    logs = "".join(file.read_text(errors="replace") for file in tmp_path.glob("*.log"))
    texts = ["op.preamble.length <= op.nbytes", "op.nread == op.preamble.nbytes"]
    page = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    assert all(text in page and text in find_lesson("hangs").read() for text in texts)
    if sys.platform != "win32":  # There, an uncaught C++ exception need not print anything.
        assert any(text in logs for text in texts), logs


def test_py_spy_shows_where_an_unprepared_process_is():
    py_spy = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or "py-spy"
    code = "def read_shard(): print(flush=True); input()\nread_shard()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as stuck:
        stuck.stdout.readline()
        spy = subprocess.run([py_spy, "dump", f"--pid={stuck.pid}"], capture_output=True, text=True)
        stuck.communicate(b"\n")
    if "permission" in spy.stderr.lower() or "requires root" in spy.stderr:
        pytest.skip("this system doesn't let py-spy trace a process")
    assert "read_shard" in spy.stdout, spy.stderr
