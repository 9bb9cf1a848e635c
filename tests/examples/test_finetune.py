"""The fine-tuning script: its refusals, and a real model trained, resumed and exported."""

import argparse
import json
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from everyrank import RankError, launch, tiny
from everyrank._launch.processes import loopback_interface
from examples import finetune


@pytest.mark.parametrize("content", ["text".encode("utf-16-le"), b"caf\xe9", None])
def test_a_file_that_is_not_utf8_text_is_named(content, tmp_path):
    path = tmp_path / "notes.txt"
    if content:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=r"notes\.txt"):
        finetune.read_text(path)


def test_too_little_text_is_refused_and_enough_is_split_without_overlap():
    flags = argparse.Namespace(text="notes.txt", batch_size=2, length=4)
    with pytest.raises(SystemExit, match="19 tokens, and two batches take 20"):
        finetune.cut_passages(list(range(19)), flags)
    passages, held_out = finetune.cut_passages(list(range(40)), flags)
    epoch = torch.cat([finetune.batch_for(step, passages, 2) for step in range(3)])
    assert sorted([*epoch.flatten().tolist(), *held_out.flatten().tolist()]) == list(range(40))


def test_a_folder_of_other_files_or_of_another_run_is_left_alone(tmp_path):
    def open_run(out, text):
        flags = argparse.Namespace(out=out, model="m", batch_size=2, length=4, lr=0.1)
        return finetune.open_run(flags, text), dist.get_rank()

    first = launch(open_run, tmp_path / "run", "one text")
    with pytest.raises(RankError, match="has another text"):
        launch(open_run, tmp_path / "run", "another")
    with pytest.raises(RankError, match="holds other files"):
        launch(open_run, tmp_path, "one text")
    assert launch(open_run, tmp_path / "run", "one text") == first


@pytest.mark.slow
def test_the_real_model_resumes_and_exports_what_one_plain_process_learns(tmp_path):
    text = tiny.decode(tiny._corpus()[:5000])
    (tmp_path / "text.txt").write_text(text)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    flags = ["--text=text.txt", "--out=run", "--batch-size=2", "--length=16"]
    for steps in (1, 3):
        command = [*torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", finetune.__file__]
        done = subprocess.run(
            [*command, *flags, f"--steps={steps}"],
            cwd=tmp_path,
            env=os.environ | {"GLOO_SOCKET_IFNAME": loopback_interface()},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
    assert "resumed after step 1" in done.stdout
    assert [path.name for path in tmp_path.glob("run/step-*")] == ["step-3"]
    report = json.loads((tmp_path / "run/report.json").read_text())

    def loss_of(model, batch):
        return tiny.loss(model(batch[:, :-1]).logits, batch[:, 1:])

    model, tokenizer = finetune.load_pretrained(report["settings"]["model"])
    sizes = argparse.Namespace(batch_size=2, length=16)
    passages, held_out = finetune.cut_passages(tokenizer(text).input_ids, sizes)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, weight_decay=0.0, fused=True)
    for step, reported in enumerate(report["losses"]):
        loss = loss_of(model, finetune.batch_for(step, passages, 2))
        assert reported == pytest.approx(loss.item(), abs=1e-3)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    exported, _ = finetune.load_pretrained(str(tmp_path / "run/model"))
    after = loss_of(exported, held_out).item()
    assert after == pytest.approx(loss_of(model, held_out).item(), abs=1e-3)
    assert after == pytest.approx(report["held_out_after"], abs=1e-3)
    # The export is the trained model, not the pretrained one.
    assert loss_of(exported, finetune.batch_for(0, passages, 2)) < report["losses"][0] - 0.1
