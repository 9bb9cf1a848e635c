"""Every rung of the ladder trains as one device does. ``tests/sim`` adds accelerators."""

import re
import shutil
import sys

import pytest
import torch
from ladder_runs import RUNGS, command, run_with_sgd

from everyrank import accelerator, examples, tiny
from everyrank._base.lessons import ROOT

pytestmark = pytest.mark.usefixtures("plain_environment")

SIZES = "--width 24 --depth 6 --heads 6 --length 18 --batch-size 24 --steps-per-epoch 2 --lr 0.5"
NOT_INSTALLED = "raise ImportError('nothing of the course is installed')"


@pytest.fixture(scope="module")
def copied_out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader") / "ladder"
    shutil.copytree(examples.path("ladder"), folder)
    shutil.copy(accelerator.__file__, folder)
    for package in ("everyrank", "psutil"):
        (folder / f"{package}.py").write_text(NOT_INSTALLED)
    return folder


@pytest.fixture(scope="module")
def as_typed(copied_out, python):
    def run(rung):
        program, *words, script = command(rung).split()
        torchrun = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
        [done] = python(*torchrun * (program == "torchrun"), *words, copied_out / script)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="module")
def on_one_device(as_typed):
    return as_typed("one_device")


@pytest.mark.parametrize("rung", RUNGS[1:])
def test_copied_out_a_rung_prints_the_losses_of_one_device(rung, as_typed, on_one_device):
    *steps, speed, memory = as_typed(rung).splitlines()
    assert steps == on_one_device.splitlines()[:-2]
    assert re.fullmatch(r"[1-9][\d,]* tokens/s", speed)
    assert re.fullmatch(r"peak memory: [1-9][\d,]{2,4} MB a rank \(the whole process\)", memory)


@pytest.mark.parametrize("page", ["README.md", "docs/index.md"])
def test_the_first_pages_show_the_real_difference_and_losses(page, on_one_device, capsys):
    text = (ROOT / page).read_text(encoding="utf-8")
    difference, terminal = re.search(r"(?s)```diff\n(.*?)```\s+```console\n(.*?)```", text).groups()
    examples.show("ladder/ddp.py", "main", since="ladder/one_device.py")
    assert difference.splitlines() == re.findall(r"(?m)^[-+] .*", capsys.readouterr().out)
    first, *_, last = on_one_device.splitlines()[:-2]
    assert terminal == "".join(f"$ {command(rung)}\n{first}\n...\n{last}\n" for rung in RUNGS[:2])


def test_on_a_warm_rank_one_device_has_the_same_losses(on_one_device, capfd):
    assert examples.one_device_losses() == examples.losses(on_one_device)
    assert capfd.readouterr() == ("", "")


def test_one_device_learns(on_one_device):
    assert re.match(r"step 1: loss \d\.\d{4}\nstep 2: ", on_one_device)
    losses = examples.losses(on_one_device)
    assert len(losses) == 8 and losses == sorted(losses, reverse=True) and losses[-1] < 3


@pytest.fixture(scope="module")
def strictly(tmp_path_factory):
    folder = tmp_path_factory.mktemp("strict")
    known = {}

    def run(rung, ranks, flags=""):
        if (rung, ranks, flags) not in known:
            # On a GPU, an optimizer takes its `foreach` path.
            output = run_with_sgd(f"{rung}.py {SIZES} {flags}", ranks, folder, foreach=True)
            known[rung, ranks, flags] = examples.losses(output)
        return known[rung, ranks, flags]

    return run


@pytest.mark.parametrize(
    ("rung", "ranks", "flags"),
    [
        *((rung, 3, "") for rung in RUNGS[1:-1]),
        ("together", 8, ""),
        ("together", 6, "--pp 1 --tp 3"),
    ],
)
def test_other_sizes_and_an_optimizer_that_heeds_the_gradients_scale(rung, ranks, flags, strictly):
    assert strictly(rung, ranks, flags) == pytest.approx(strictly("one_device", 1), abs=1.5e-4)


def test_no_loss_is_so_near_a_rounding_that_another_processor_would_print_another(monkeypatch):
    script, losses = examples.load("ladder/one_device.py"), []
    monkeypatch.setattr(sys, "argv", ["one_device.py"])
    script.init_distributed = lambda: torch.device("cpu")
    script.Report.step = lambda self, loss: losses.append(loss.item())
    script.Report.finish = lambda self: None
    script.main()
    assert min(abs(loss % 1e-4 - 0.5e-4) for loss in losses) > 1.5e-5


@pytest.mark.parametrize(
    ("rung", "flags", "complaint"),
    [
        ("ddp", "--batch-size 5", "--batch-size is 5, and can't be split 2 ways"),
        ("tensor_parallel", "--heads 1", "--heads is 1, and can't be split 2 ways"),
        ("pipeline_parallel", "--batch-size 6", "batch is 6, and can't be split 4 ways"),
        ("context_parallel", "--length 9", "--length is 9, and can't be split 2 ways"),
        ("together", "--tp 3", "ranks is 4, and can't be split 6 ways"),
    ],
)
def test_a_size_that_does_not_divide_is_refused(rung, flags, complaint):
    assert complaint in examples.run(f"{command(rung)} {flags} 2>&1", status=1)


@pytest.mark.parametrize("flags", ["--width 0", "--epochs -1", "--length 1.5", "--heads 5"])
def test_a_size_that_makes_no_sense_is_refused(flags, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ddp.py", *flags.split()])
    with pytest.raises(SystemExit):
        examples.load("ladder/common.py").parse_flags()
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_peak_memory_is_not_that_of_the_process_that_started_the_rung():
    ballast = torch.ones(300_000_000)  # 1.2 GB, in this process
    output = examples.run("EVERYRANK_DEVICE=cpu python one_device.py --epochs 1")
    megabytes = int(re.search(r"peak memory: ([\d,]+) MB", output)[1].replace(",", ""))
    assert 100 < megabytes < ballast.nbytes / 1e6


def test_a_finished_run_is_left_as_it_is(tmp_path):
    examples.run("python ddp_checkpoint.py --epochs 1", tmp_path)
    saved = (tmp_path / "checkpoint.pt").read_bytes()
    again = examples.run("python ddp_checkpoint.py --epochs 1", tmp_path)
    assert again == "All 4 steps were done already. To go on, raise --epochs.\n"
    assert (tmp_path / "checkpoint.pt").read_bytes() == saved


def test_a_passages_targets_are_its_next_tokens():
    inputs, targets = examples.load("ladder/data.py").make_data(5, 1000).tensors
    assert inputs.shape == targets.shape == (5, 1000)
    assert torch.equal(inputs.flatten()[1:], targets.flatten()[:-1])
    sums = re.findall(r"(\d+) plus (\d+) is (\d+)\. ", tiny.decode(inputs.flatten()))
    assert len(sums) > 200 and all(int(a) + int(b) == int(c) for a, b, c in sums)
