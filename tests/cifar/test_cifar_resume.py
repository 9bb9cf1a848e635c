"""Checkpoints: a run that is stopped, killed or moved ends where an unbroken one does."""

import errno
import os
import random
import signal
import time
from pathlib import Path

import cifar_command
import cifar_forms as forms
import psutil
import pytest
import torch
import torch.distributed as dist
from cifar_command import assert_identical, run, sgd, started, status, weights, with_config
from torch import nn

from everyrank.cifar import LeNet, load_cifar10
from everyrank.cifar._checkpoint import Saved, claim, open_checkpoint
from everyrank.cifar._flags import UsageError, build_parser, plan
from everyrank.cifar._job import History
from everyrank.cifar.engine import shared_memory
from everyrank.cifar.recipes import RECIPES
from everyrank.cifar.recipes.lenet import Recipe

folder = cifar_command.folder
slow = pytest.mark.slow

ADAM = {
    "train_batch_size": 12,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "Adam", "params": {"lr": 1e-3, "eps": 1e-4}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 6}},
    "gradient_clipping": 0.3,
}
SAVING = "--checkpoint-dir run --export resumed.pt"
CHECKPOINT = Path("run/checkpoint.pt")
EXPERTS = "--moe --ep-world-size 2 --num-experts 2 --noisy-gate-policy RSample --moe-param-group"


class Accident(Recipe):
    """A model with buffers and dropout, whose rank can be killed in a step or in a save."""

    name = "accident"

    def __init__(self, step=None, save=None, disk_full=False):
        self.step, self.save, self.disk_full = step, save, disk_full

    def model(self, train):
        # This runs in the rank. Unlike shared memory, Gloo sums in an order that can change.
        shared_memory._MOST_RANKS = 0
        if self.save:
            os.fsync = self.in_a_save
        return nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(0.2), *LeNet())

    def in_a_save(self, descriptor):
        self.save -= 1
        if self.save == 0:
            os.ftruncate(descriptor, 1000)
            if self.disk_full:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            os.kill(os.getpid(), signal.SIGKILL)

    def inputs(self, images, seed, epoch):
        pixels = super().inputs(images, seed, epoch)

        def counted(indices):
            if self.step and dist.get_rank() == 1:
                self.step -= 1 / ADAM["gradient_accumulation_steps"]
                if self.step == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
            return pixels(indices)

        return counted


@pytest.fixture
def arrange(monkeypatch):
    return lambda **accident: monkeypatch.setitem(RECIPES, "accident", Accident(**accident))


def saved_steps():
    return len(weights(CHECKPOINT)["history"]["step_losses"]) if CHECKPOINT.exists() else 0


def results(report):
    scores = [(entry["step"], entry["accuracy"]) for entry in report["evaluations"]]
    return [scores, *(report[key] for key in ("step_losses", "epoch_losses", "confusion", "steps"))]


def test_ranks_killed_in_steps_and_in_saves_end_with_the_same_bits(arrange):
    # Three ranks, because a sum of two numbers is the same in either order.
    flags = f"--nproc 3 --recipe accident --epochs 3 --eval-every 3 {with_config(ADAM)}"
    arrange()
    unbroken = run(f"{flags} --export unbroken.pt")
    flags += f" {SAVING} --save-every 2"
    for accident, kept in [({"save": 1}, 0), ({"step": 4}, 2), ({"save": 3}, 6)]:
        arrange(**accident)
        assert status(flags) == 1
        assert saved_steps() == kept
        assert len(list(Path("run").glob("*.partial"))) == ("save" in accident)
    seconds = weights(CHECKPOINT)["history"]["train_seconds"]
    arrange()
    resumed = run(flags)
    assert_identical("resumed.pt", "unbroken.pt")
    assert results(resumed) == results(unbroken)
    assert resumed["resumed_at"] == [2, 6] and resumed["train_seconds"] > seconds
    assert not list(Path("run").glob("*.partial"))

    Path("resumed.pt").unlink()
    assert run(flags) == resumed  # nothing is left to train
    assert_identical("resumed.pt", "unbroken.pt")


def kill_command(flags, past_step, delay=0.0):
    """Start the command, and kill it without warning once it has saved beyond ``past_step``."""
    with started(flags) as process:
        deadline = time.monotonic() + 120
        while saved_steps() <= past_step:
            assert process.poll() is None, Path("log.txt").read_text()
            assert time.monotonic() < deadline
            time.sleep(0.02)
        time.sleep(delay)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    while any(map(is_alive, family)):
        assert time.monotonic() < deadline, "a rank outlived the command"
        time.sleep(0.02)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("kills", [1, pytest.param(8, marks=slow)])
def test_the_command_killed_from_outside_ends_with_the_same_bits(kills):
    flags, moments = f"--nproc 2 --epochs 1000 {with_config(ADAM)}", random.Random(0)
    for _ in range(kills):
        kill_command(f"{flags} {SAVING} --save-every 1", saved_steps(), moments.uniform(0, 0.1))
    flags += f" --max-steps {saved_steps() + 5}"
    resumed, unbroken = run(f"{flags} {SAVING}"), run(f"{flags} --export unbroken.pt")
    assert_identical("resumed.pt", "unbroken.pt")
    assert results(resumed) == results(unbroken) and len(resumed["resumed_at"]) == kills


@pytest.mark.parametrize(
    "flags",
    [
        "--nproc 2 --dtype fp16",
        f"--nproc 2 {EXPERTS}",
        *(pytest.param(f"--nproc 3 --stage {n}", marks=slow) for n in (1, 2, 3)),
        pytest.param("--nproc 2 --stage 3 --dtype bf16", marks=slow),
        pytest.param("--nproc 2 --stage 2 --dtype fp16", marks=slow),
        pytest.param(f"--nproc 2 --stage 2 {EXPERTS}", marks=slow),
        *(pytest.param(f"--nproc 3 --engine deepspeed --stage {n}", marks=slow) for n in range(4)),
        pytest.param("--nproc 2 --engine deepspeed --stage 2 --dtype bf16", marks=slow),
        pytest.param(f"--nproc 2 --engine deepspeed --stage 1 {EXPERTS}", marks=slow),
    ],
)
def test_every_way_to_train_resumes_with_the_same_bits(flags):
    unbroken = run(f"{flags} --export unbroken.pt", ADAM)
    run(f"{flags} {SAVING} --max-steps 3", ADAM)
    assert run(f"{flags} {SAVING}", ADAM)["step_losses"] == unbroken["step_losses"]
    assert_identical("resumed.pt", "unbroken.pt")


@pytest.mark.parametrize("name", ["fast", pytest.param("best", marks=slow)])
def test_every_recipe_resumes_with_the_same_bits_but_not_for_more_epochs(name, capsys):
    flags = f"--nproc 2 --recipe {name} --batch-size 24 --epochs 2"
    run(f"{flags} --export unbroken.pt")
    run(f"{flags} {SAVING} --max-steps 1")
    run(f"{flags} {SAVING}")
    assert_identical("resumed.pt", "unbroken.pt")
    assert status(f"{flags} {SAVING} --epochs 3") == 1
    assert "--epochs was 2 and is now 3" in capsys.readouterr().err


@pytest.mark.parametrize("engine", ["torch", pytest.param("deepspeed", marks=slow)])
def test_a_run_moves_between_ranks_stages_and_engines_and_gains_epochs(engine):
    unbroken = run("--nproc 1 --epochs 3 --export unbroken.pt", ADAM)
    run(f"{SAVING} --nproc 2 --stage 3 --max-steps 3", ADAM)
    run(f"{SAVING} --nproc 3 --stage 1 --max-steps 6 --engine {engine}", ADAM)
    run(f"{SAVING} --nproc 2 --stage 2", ADAM)
    resumed = run(f"{SAVING} --nproc 1 --epochs 3", ADAM)
    assert resumed["resumed_at"] == [3, 6, 8]
    assert resumed["step_losses"] == pytest.approx(unbroken["step_losses"], abs=1e-5)
    torch.testing.assert_close(weights("resumed.pt"), weights("unbroken.pt"))


def test_a_run_changes_precision():
    unbroken = run("--nproc 1", ADAM)
    for dtype, steps in [("fp32", 2), ("fp16", 4), ("bf16", 6), ("fp32", 8)]:
        resumed = run(f"{SAVING} --nproc 1 --dtype {dtype} --max-steps {steps}", ADAM)
    assert resumed["step_losses"] == pytest.approx(unbroken["step_losses"], abs=0.01)


def test_scoring_and_saving_do_not_change_a_noisy_run():
    run(f"--nproc 2 {EXPERTS} --export unbroken.pt", ADAM)
    run(f"--nproc 2 {EXPERTS} {SAVING} --eval-every 1 --save-every 1", ADAM)
    assert_identical("resumed.pt", "unbroken.pt")


def test_another_run_or_a_damaged_file_is_refused_and_nothing_is_overwritten(
    folder, arrange, capsys
):
    arrange()
    run(f"--nproc 1 {SAVING}")
    good, content = CHECKPOINT.read_bytes(), weights(CHECKPOINT)

    def refusal(flags=""):
        files = [CHECKPOINT, Path("report.json"), Path("resumed.pt")]
        before = [path.read_bytes() for path in files]
        capsys.readouterr()
        assert status(f"--nproc 1 {SAVING} {flags}") == 1
        assert [path.read_bytes() for path in files] == before
        return capsys.readouterr().err.splitlines()[-1]

    other = forms.class_folders(folder, pixels=forms.PIXELS[::-1])
    assert "another run: --seed was 0 and is now 1. " in refusal("--seed 1")
    assert "the data was CIFAR-10 with hash" in refusal(f"--data {other}")
    assert "--recipe was lenet and is now accident" in refusal("--recipe accident")
    assert "--moe was not set and is now True. " in refusal("--moe")
    assert "train_batch_size was 16 and is now 8" in refusal("--batch-size 8")
    assert "optimizer.type was Adam and is now SGD" in refusal(with_config(sgd(0.1)))
    assert "is at step 6, but this command ends at step 3" in refusal("--epochs 1")
    with claim(Path("run")):
        assert "another run is using" in refusal()

    middle = len(good) // 2
    flipped = (
        good[:middle] + bytes(255 - byte for byte in good[middle:][:200]) + good[middle + 200 :]
    )
    for damaged in (b"", good[:middle], flipped, Path("resumed.pt").read_bytes()):
        CHECKPOINT.write_bytes(damaged)
        assert "checkpoint.pt is damaged" in refusal()
    torch.save(LeNet(), CHECKPOINT)  # a pickled class, which is never loaded
    assert "not a checkpoint of this trainer" in refusal()
    torch.save(content | {"format_version": 3}, CHECKPOINT)
    assert "upgrade everyrank" in refusal()

    CHECKPOINT.write_bytes(good)
    run(f"--nproc 1 {SAVING} --data {forms.python_batches(folder)}")  # the same images


def test_a_full_disk_is_named_and_the_last_save_survives(arrange, capsys):
    arrange(save=2, disk_full=True)
    assert status(f"--nproc 2 --recipe accident {SAVING}") == 1
    said = capsys.readouterr().err
    assert f"error: cannot write the checkpoint {CHECKPOINT}: No space left" in said
    assert saved_steps() == 3 and not list(Path("run").glob("*.partial"))


def test_diverged_weights_never_replace_a_checkpoint():
    run(f"--nproc 1 {SAVING} --save-every 1", sgd(1e18, gradient_clipping=0), expected=1)
    assert all(value.isfinite().all() for value in weights(CHECKPOINT)["state"]["model"].values())


def test_what_no_key_states_must_not_change_either(folder):
    data = load_cifar10("data.tar.gz")

    def opened(config, ranks):
        args = build_parser().parse_args(f"--engine deepspeed {with_config(config)}".split())
        return open_checkpoint(folder, plan(args, ranks, "cpu", 50), data)

    def adamw(**params):
        return {"train_batch_size": 12, "optimizer": {"type": "AdamW", "params": params}}

    summed = sgd(0.1, gradient_allreduce_op="sum")
    for then, now, difference in [
        ((adamw(), 1), (adamw(torch_adam=True), 1), "torch_adam brings was not set and is now"),
        ((summed, 2), (summed, 3), "are summed was 2 and is now 3"),
    ]:
        first = opened(*then)
        first.save(Saved(History(), {"model": {}}, []))
        assert opened(*then).found
        with pytest.raises(UsageError, match=difference):
            opened(*now)
        first.path.unlink()

    # Version 1 didn't record these, and its runs still resume.
    first = opened(summed, 2)
    first.save(Saved(History(), {"model": {}}, []))
    content = weights(first.path) | {"format_version": 1}
    del content["run"]["the number of ranks whose gradients are summed"]
    torch.save(content, first.path)
    assert opened(summed, 2).found


def test_version_2_of_the_checkpoint():
    """Saved runs rely on all of this: to change any, raise the version and still read this one."""
    run(f"--nproc 1 {SAVING}", ADAM)
    content = weights(CHECKPOINT)
    assert content.keys() == {"format_version", "run", "history", "state", "random"}
    assert content["format_version"] == 2
    assert content["history"].keys() == {
        "step_losses",
        "evaluations",
        "resumed_at",
        "train_seconds",
    }
    state = content["state"]
    assert state.keys() == {
        *("version", "model", "optimizer", "scheduler"),
        *("global_steps", "skipped_steps", "loss_scale"),
    }
    assert state["version"] == 1 and state["model"].keys() == LeNet().state_dict().keys()
    assert state["optimizer"].keys() == {"kind", "state", "groups"}
    assert state["optimizer"]["state"]["0.weight"].keys() == {"step", "exp_avg", "exp_avg_sq"}
    assert [rank.keys() for rank in content["random"]] == [{"cpu"}]
    assert content["run"] == {
        "--recipe": "lenet",
        "--seed": 0,
        "the data": "CIFAR-10 with hash fcfc260a89a9",
        "train_batch_size": 12,
        "gradient_clipping": 0.3,
        "optimizer.type": "Adam",
        "optimizer.params.lr": 1e-3,
        "optimizer.params.eps": 1e-4,
        "scheduler.type": "WarmupLR",
        "scheduler.params.warmup_num_steps": 6,
    }
