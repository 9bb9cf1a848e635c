"""The lesson fault_tolerance runs the parts of examples/resumable.py. This runs the script."""

import torch
from torch.testing import assert_close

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
