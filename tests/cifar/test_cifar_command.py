"""``python -m everyrank.cifar``, from its flags to its report."""

import json
import re

import cifar_command
import pytest
import torch
from cifar_command import run, sgd, status, weights, with_config

from everyrank._cli import main as everyrank
from everyrank._launch import limits
from everyrank.cifar import LeNet, load_cifar10, normalize
from everyrank.cifar._cli import main
from everyrank.cifar._train import epoch_order
from everyrank.cifar.data.dataset import CLASSES

folder = cifar_command.folder


def test_version_1_of_the_report_and_the_default_recipe(folder, capsys):
    """Readers of version 1 rely on these keys: to rename or drop one, raise the version."""
    report = run("--nproc 2 --epochs 3 --seed 5")
    confusion = torch.tensor(report.pop("confusion"))
    assert confusion.sum(dim=1).tolist() == [1] * 10
    assert report.pop("accuracy") == confusion.trace().item() / 10
    assert report.pop("class_accuracy") == dict(zip(CLASSES, confusion.diag(), strict=True))
    assert report.pop("images_per_second") * report.pop("train_seconds") == pytest.approx(9 * 16)
    assert report.pop("epoch_losses") == pytest.approx([2.3] * 3, abs=0.1)
    assert report.pop("step_losses") == pytest.approx([2.3] * 9, abs=0.15)
    (evaluation,) = report.pop("evaluations")
    assert evaluation.keys() == {"step", "train_seconds", "accuracy"} and evaluation["step"] == 9
    assert report.pop("config") == {
        "train_batch_size": 16,
        "train_micro_batch_size_per_gpu": 8,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 1.0,
        "optimizer.type": "Adam",
        "optimizer.params.lr": 1e-3,
        "optimizer.params.betas": [0.8, 0.999],
        "optimizer.params.eps": 1e-8,
        "optimizer.params.weight_decay": 3e-7,
        "scheduler.type": "WarmupLR",
        "scheduler.params.warmup_min_lr": 0,
        "scheduler.params.warmup_max_lr": 1e-3,
        "scheduler.params.warmup_num_steps": 1000,
    }
    assert report == {
        "format_version": 1,
        "data": "CIFAR-10",
        "data_source": str(folder / "data.tar.gz"),
        "train_images": 50,
        "test_images": 10,
        "recipe": "lenet",
        "epochs": 3,
        "steps": 9,
        "skipped_steps": 0,
        "resumed_at": [],
        "seed": 5,
        "engine": "torch",
        "stage": 0,
        "dtype": "fp32",
        "moe": None,
        "world_size": 2,
        "device": "cpu",
        "torch": torch.__version__,
    }
    said = capsys.readouterr()
    assert "epoch 3/3: 100%" in said.err
    assert f"from {folder / 'data.tar.gz'}" in said.out
    assert "(the whole set has 50,000 and 10,000)" in said.out and "on 10 test images" in said.out


def test_the_seed_decides_the_result_and_the_number_of_ranks_does_not(folder):
    alone = run("--nproc 1", sgd(0.1))
    shared = run("--nproc 3", sgd(0.1, gradient_accumulation_steps=2))
    assert shared["epoch_losses"] == pytest.approx(alone["epoch_losses"], abs=1e-5)
    assert shared["test_images"] == 10
    other = run("--nproc 1 --seed 1", sgd(0.1))
    assert other["epoch_losses"] != pytest.approx(alone["epoch_losses"], abs=1e-4)


def test_step_losses_and_the_export_are_those_of_a_plain_loop(capsys):
    config = sgd(0.1, gradient_accumulation_steps=2, gradient_clipping=0)
    report = run("--nproc 2 --max-steps 7 --log-interval 4 --export model.pt", config)
    data = load_cifar10("data.tar.gz")
    torch.manual_seed(0)
    model, losses = LeNet(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.cat([epoch_order(50, 12, 0, epoch) for epoch in range(2)])[:7]:
        logits = model(normalize(data.train.images[batch]))
        loss = torch.nn.functional.cross_entropy(logits, data.train.labels[batch])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert report["step_losses"] == pytest.approx(losses, abs=1e-5) and report["steps"] == 7
    assert report["epoch_losses"] == pytest.approx([sum(losses[:4]) / 4, sum(losses[4:]) / 3])
    torch.testing.assert_close(dict(weights("model.pt")), dict(model.state_dict()))

    logged = re.findall(r"\[(\d), +(\d+)\] loss: (.*)", capsys.readouterr().out)
    assert [line[:2] for line in logged] == [("1", "4"), ("1", "8"), ("2", "4")]
    means = [sum(losses[start : start + 2]) / 2 for start in (0, 2, 4)]
    assert [float(line[2]) for line in logged] == pytest.approx(means, abs=1e-3)


def test_eval_every_scores_the_model_of_that_moment():
    report = run("--nproc 2 --epochs 3 --eval-every 5", sgd(0.3))
    steps, seconds, accuracies = zip(*map(dict.values, report["evaluations"]), strict=True)
    assert steps == (5, 10, 12) and list(seconds) == sorted(seconds)
    assert (seconds[-1], accuracies[-1]) == (report["train_seconds"], report["accuracy"])
    stopped = run("--nproc 2 --epochs 3 --eval-every 5 --max-steps 10", sgd(0.3))
    assert [entry["step"] for entry in stopped["evaluations"]] == [5, 10]
    assert stopped["accuracy"] == accuracies[1]


def test_the_command_of_deepspeeds_moe_example_runs():
    report = run(
        "--nproc 2 --local_rank=0 --log-interval 100 --deepspeed --moe --ep-world-size 2 "
        "--num-experts 2 --top-k 1 --noisy-gate-policy RSample --moe-param-group -e 1"
    )
    assert report["steps"] == 3 and report["moe"]["num_experts"] == [2]


def test_help_shows_the_name_that_was_typed(capsys):
    with pytest.raises(SystemExit, match="0"):
        everyrank(["cifar", "--help"])
    assert capsys.readouterr().out.startswith("usage: everyrank cifar ")


def test_each_epoch_has_its_own_order_without_repeats():
    first, second = (epoch_order(50, 16, seed=0, epoch=epoch) for epoch in (0, 1))
    assert first.shape == (3, 16) and len(first.unique()) == 48
    assert not torch.equal(first, second)


def test_auto_is_filled_from_the_flags_and_shown(folder, capsys):
    config = {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "bf16": {"enabled": True},
    }
    assert run("--nproc 2 --batch-size 24", config)["steps"] == 4
    said = capsys.readouterr().out
    assert "batch 24 = micro-batch 12" in said and "optimizer.params.lr = 0.001" in said


def test_a_diverged_run_fails_and_its_report_is_still_json(folder, capsys):
    report = run("--nproc 1 --export model.pt", sgd(1e18, gradient_clipping=0), expected=1)
    assert not (folder / "model.pt").exists()
    assert report["epoch_losses"][-1] is None
    assert "diverged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("epochs", "message"), [(1, "every step overflowed"), (9, "steps are being skipped")]
)
def test_a_run_that_skips_every_step_fails(folder, capsys, epochs, message):
    config = with_config(sgd(0.1, fp16={"enabled": True, "loss_scale": 1e12}))
    assert status(f"--nproc 1 --epochs {epochs} --export model.pt {config}") == 1
    assert capsys.readouterr().err.splitlines()[-1].startswith(f"error: {message}")
    assert not (folder / "model.pt").exists()


def test_a_diverged_run_stops_within_twenty_steps():
    report = run("--nproc 2", sgd(1e18, gradient_clipping=0, train_batch_size=2), expected=1)
    assert report["steps"] == 20 and report["step_losses"][-1] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "pass --data PATH, or --download"),
        ("--data generated", "generated does not exist"),
        ("--data empty", "no CIFAR-10 in empty"),
        ("--data cut.tar.gz", "cut.tar.gz"),
        ("--data data.tar.gz --nproc 3", "use 15 or 18"),
        ("--data data.tar.gz --nproc 999", "--nproc"),
        ("--data data.tar.gz --batch-size 64", "more than the 50 training images"),
        ("--data data.tar.gz --deepspeed_config absent.json", "absent.json"),
        ("--deepspeed_config config.json --batch-size 8", "leave the flag out"),
        ("--data data.tar.gz --report empty", "it is a folder"),
        ("--data data.tar.gz --report absent/report.json", "absent does not exist"),
        ("--data data.tar.gz --report data.tar.gz", "would overwrite --data"),
        ("--deepspeed_config config.json --report config.json", "would overwrite --deepspeed"),
        ("--data data.tar.gz --export data.tar.gz", "would overwrite --data"),
        ("--export report.json", "would overwrite --report"),
        ("--export absent/model.pt", "absent does not exist"),
        ("--checkpoint-dir run --export run/checkpoint.pt", "would overwrite the checkpoint"),
        ("--checkpoint-dir config.json", "it is a file"),
        ("--save-every 5", "add --checkpoint-dir"),
    ],
)
def test_bad_input_is_one_clear_line_and_nothing_is_lost(
    folder, monkeypatch, capsys, flags, message
):
    monkeypatch.setenv("EVERYRANK_CIFAR10", "generated")  # for lessons: the trainer never obeys it
    (folder / "empty").mkdir()
    (folder / "cut.tar.gz").write_bytes((folder / "data.tar.gz").read_bytes()[:50_000])
    (folder / "config.json").write_text(json.dumps(sgd(0.1)))
    (folder / "report.json").write_text("an earlier report")
    before = {path: path.read_bytes() for path in folder.glob("*.*")}
    assert main(f"--report report.json {flags}".split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line
    assert {path: path.read_bytes() for path in folder.glob("*.*")} == before


def test_the_report_does_not_replace_data_named_by_the_environment(monkeypatch, capsys):
    monkeypatch.setenv("EVERYRANK_CIFAR10", "data.tar.gz")
    assert main(["--report", "data.tar.gz"]) == 1
    assert "would overwrite EVERYRANK_CIFAR10" in capsys.readouterr().err


def test_too_little_memory_for_the_data_is_a_clear_error(monkeypatch, capsys):
    monkeypatch.setattr(limits, "_FORKED_RANK_BYTES", 1)
    monkeypatch.setattr(limits, "_FRESH_RANK_BYTES", 1)
    monkeypatch.setattr(limits, "available_memory", lambda: 1000)
    assert main(["--data", "data.tar.gz", "--nproc", "2"]) == 1
    assert "error: --nproc=2 needs about" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--epochs 0", "--nproc two", "--seed -1", "--data="])
def test_a_bad_flag_is_named(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(flags.split())
    assert f"{flags.split()[0].rstrip('=')}: needs a" in capsys.readouterr().err
