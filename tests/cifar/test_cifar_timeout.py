"""A rank that is stopped ends the run, and is named."""

import os
import signal
from pathlib import Path

import cifar_command
import psutil
import pytest
import torch.distributed as dist
from cifar_command import status, weights

from everyrank.cifar import _flags
from everyrank.cifar.recipes import RECIPES
from everyrank.cifar.recipes.lenet import Recipe

folder = cifar_command.folder


class Stopping(Recipe):
    name = "stopping"

    def __init__(self, rank):
        self.rank = rank

    def inputs(self, images, seed, epoch):
        if epoch == 1 and dist.get_rank() == self.rank:
            Path("pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        return super().inputs(images, seed, epoch)


@pytest.mark.parametrize(("stage", "stopped"), [(0, 1), (3, 0)], ids=["shared memory", "Gloo"])
def test_a_stopped_rank_is_named_and_ended(monkeypatch, capsys, stage, stopped):
    monkeypatch.setitem(RECIPES, "stopping", Stopping(stopped))
    monkeypatch.setattr(_flags, "_TIMEOUT_SECONDS", 8)
    flags = f"--nproc 3 --batch-size 12 --recipe stopping --stage {stage} --checkpoint-dir run"
    assert status(flags) == 1
    error = capsys.readouterr().err.splitlines()[-1]
    assert error.startswith("error: ") and f"gave up waiting for rank {stopped}, " in error
    assert not psutil.pid_exists(int(Path("pid").read_text()))
    assert len(weights("run/checkpoint.pt")["history"]["step_losses"]) == 4
