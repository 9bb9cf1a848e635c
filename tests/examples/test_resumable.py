"""The lesson fault_tolerance runs the parts of examples/resumable.py. This runs the script."""

import contextlib

import torch
from filelock import FileLock
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from everyrank import examples, launch


def test_the_script_resumes_a_stopped_run(plain_environment, tmp_path):
    job = examples.load("resumable.py")

    def train_until(step, name):
        run = job.Run()
        job.train(run, tmp_path / name, lambda: run.step == step)

    launch(train_until, job.STEPS, "unbroken.pt")
    launch(train_until, 7, "checkpoint.pt")
    # A script that began afresh would reach the same weights, but would not keep this mark.
    state = torch.load(tmp_path / "checkpoint.pt")
    state["optimizer"]["param_groups"][0]["mark"] = 1
    job.save(state, tmp_path / "checkpoint.pt")

    said = examples.run("torchrun --standalone --nproc-per-node 2 examples/resumable.py", tmp_path)
    assert "Stopped after step 30 of 30." in said
    resumed, unbroken = (torch.load(tmp_path / name) for name in ("checkpoint.pt", "unbroken.pt"))
    assert resumed["optimizer"]["param_groups"][0]["mark"] == 1
    assert_close(resumed["model"], unbroken["model"], rtol=0, atol=0)


def test_another_run_is_refused_and_one_without_settings_resumes(tmp_path):
    job, path = examples.load("resumable.py"), tmp_path / "checkpoint.pt"

    def attempt(until, edits):
        constants = job.train.__globals__
        before = constants.copy()
        constants.update(edits)
        try:
            run = job.Run()
            job.train(run, path, lambda: run.step == until)
            return run.step
        except SystemExit as refusal:
            return refusal.code
        finally:
            constants.update(before)

    def said(until, **edits):
        return launch(attempt, until, edits, device="cpu")[0]

    assert said(1) == 1
    stored = path.read_bytes()
    refusal = said(2, STEPS=40, BATCH=6, LR=0.1, data=TensorDataset(*job.data[:48]))
    assert "had {'steps': 30, 'batch': 12, 'lr': 0.02, 'data': " in refusal
    assert "multiple of the 2 ranks" in said(2, BATCH=3) and path.read_bytes() == stored

    state = torch.load(path)
    del state["settings"]
    job.save(state, path)
    assert "had {'lr': 0.02}" in said(2, LR=0.1) and said(2) == 2


def test_a_second_job_is_refused_on_every_rank(tmp_path):
    job = examples.load("resumable.py")

    def start():
        with contextlib.chdir(tmp_path):
            try:
                job.main()
            except SystemExit as refusal:
                return refusal.code

    with FileLock(tmp_path / "checkpoint.lock"):
        assert all("another job holds" in said for said in launch(start, device="cpu"))
    assert not (tmp_path / "checkpoint.pt").exists()
