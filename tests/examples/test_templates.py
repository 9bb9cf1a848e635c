"""The three training scripts give the same losses, and resume exactly."""

import contextlib
import io
import logging
import re
import runpy
import shutil
import sys

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from everyrank import examples, launch

# Nine steps are an epoch. The 25 held-out lines make shares of 13 and 12, or two batches and one.
FLAGS = ["--steps", "14", "--save-every", "4", "--micro-batch", "12"]
RANKS = {"single": 1, "ddp": 2, "fsdp": 2}


class Crash(BaseException):
    pass


def run(kind, words, crash_after=None):
    def crash(optimizer, *_):
        if next(iter(optimizer.state.values()))["step"] == crash_after:
            raise Crash

    register_optimizer_step_post_hook(crash)
    logging.getLogger().handlers.clear()
    sys.argv = ["train.py", *map(str, words)]
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(Crash):
        try:
            runpy.run_path(str(examples.path(f"train_{kind}.py")), run_name="__main__")
        except SystemExit as error:
            print(error)
    return output.getvalue()


def train(kind, out, *words, ranks=None, crash_after=None):
    words = [*FLAGS, "--out", out, *words]
    size = ranks or RANKS[kind]
    first, *rest = launch(run, kind, words, crash_after, world_size=size, device="cpu")
    assert "loss" not in "".join(rest)
    return first


def losses(output):
    return {name: float(loss) for name, loss in re.findall(r"(.*loss) ([\d.]+)", output)}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    found = losses(train("single", tmp_path_factory.mktemp("alone")))
    assert len(found) == 14 + 4 and found["step 14: loss"] < 0.7 * found["step 1: loss"]
    return found


@pytest.mark.parametrize(("kind", "ranks"), [("ddp", 2), ("fsdp", 2), ("fsdp", 3)])
def test_a_port_gives_the_same_losses(alone, tmp_path, kind, ranks):
    assert losses(train(kind, tmp_path, ranks=ranks)) == pytest.approx(alone, abs=1e-4)


def test_bfloat16_is_used_and_stays_close(alone, tmp_path):
    first = losses(train("fsdp", tmp_path, "--bf16", crash_after=3))
    assert first == pytest.approx({name: alone[name] for name in first}, abs=0.05)
    assert first["step 1: loss"] != alone["step 1: loss"]


@pytest.mark.parametrize("kind", RANKS)
def test_a_run_resumes_exactly_in_the_middle_of_an_epoch(tmp_path, kind):
    whole = train(kind, tmp_path / "whole", "--dropout", 0.2)
    train(kind, tmp_path / "cut", "--dropout", 0.2, crash_after=7)
    rest = train(kind, tmp_path / "cut", "--dropout", 0.2)
    assert rest.startswith("resumed after step 4\nstep 5:") and whole.endswith(
        rest.split("\n", 1)[1]
    )
    a, b = (torch.load(tmp_path / name / "checkpoint.pt") for name in ("whole", "cut"))
    torch.testing.assert_close(a["model"], b["model"], atol=0, rtol=0)
    torch.testing.assert_close(a["optimizer"]["state"], b["optimizer"]["state"], atol=0, rtol=0)


def test_one_script_resumes_anothers_run(alone, tmp_path):
    train("fsdp", tmp_path, crash_after=6)
    train("single", tmp_path, crash_after=10)
    rest = losses(train("ddp", tmp_path))
    assert len(rest) == 6 + 2 and rest == pytest.approx({n: alone[n] for n in rest}, abs=1e-4)


def test_text_as_people_save_it_and_text_that_wont_do(tmp_path):
    lines = [f"línea {n**3}" for n in range(40)]
    saved = {
        "clean": "\n".join(lines).encode(),
        "windows": ("\r\n\r\n".join(lines) + "\r\n").encode("utf-8-sig"),
        "latin": "\n".join(lines).encode("latin-1"),
        "short": b"one line",
    }
    said = {}
    for name, content in saved.items():
        (text := tmp_path / f"{name}.txt").write_bytes(content)
        said[name] = train("single", tmp_path / name, "--text", text, "--steps", 1)
    assert said["clean"] == said["windows"] and losses(said["clean"])
    assert "must name a UTF-8 file" in said["latin"] and "Lower --batch-size" in said["short"]


def test_a_template_needs_only_torch_and_the_helper(python, tmp_path):
    shutil.copy(examples.path("train_fsdp.py"), tmp_path)
    shutil.copy(sys.modules["everyrank.accelerator"].__file__, tmp_path)
    (tmp_path / "everyrank.py").write_text("raise ImportError")
    [done] = python(tmp_path / "train_fsdp.py", "--steps", 1, "--out", tmp_path / "run")
    assert done.returncode == 0 and "held-out loss" in done.stdout, done.stderr
