"""Machines with too few devices, or with a backend that lacks something."""

import json
import random
import textwrap

import pytest

pytestmark = pytest.mark.sim

TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
SHARED = {"SIM_DEVICES": "1", "EVERYRANK_SHARE_DEVICES": "1"}
TRAIN = """
import os, torch, torch.distributed as dist
from everyrank import current_device, init_distributed, launch

def train():
    device = current_device()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(device))
    model(torch.full((1,), dist.get_rank() + 1.0, device=device)).backward()
    torch.optim.Adam(model.parameters()).step()
    # As PyTorch does in Adam's step and in a checkpoint, whatever the tensors' device.
    if torch.accelerator.is_available():
        torch.accelerator.current_stream()
    return f"{device} {dist.get_backend()} {model.module.weight.grad.item():g}"

def say(*words):
    os.write(1, f"{' '.join(words)}\\n".encode())
"""
IN_A_JOB = "init_distributed(); say(train()); dist.barrier(); dist.destroy_process_group()"


@pytest.fixture
def run(on_sim, tmp_path):
    def run(code, *launcher, **variables):
        (script := tmp_path / "script.py").write_text(TRAIN + textwrap.dedent(code))
        done = on_sim(*launcher, script, **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.splitlines(), done.stderr

    return run


def test_launched_ranks_share_a_device_as_far_as_its_memory_goes(run):
    code = """
        say(*launch(train))
        say(*launch(train, world_size=3))
        try:
            launch(train, world_size=5)
        except RuntimeError as error:
            say(str(error))
    """
    (two, three, five), said = run(code, SIM_MEMORY_GB="4.5", **SHARED)
    assert two == " ".join(["sim:0 simccl 1.5"] * 2) and three == " ".join(["sim:0 simccl 2"] * 3)
    assert "5 ranks can't share 1 sim device(s)" in five and "room for 4" in five
    assert said.count("timings mean nothing") == 1


def test_torchruns_ranks_share_a_device_in_a_launch(run):
    lines, said = run("say(*launch(train))", *TORCHRUN, **SHARED)
    assert lines == ["sim:0 simccl 1.5 sim:0 simccl 1.5"] * 2
    assert said.count("timings mean nothing") == 1


def test_in_a_job_a_shared_launch_can_follow_one_that_needed_no_sharing(run):
    code = "for size in (2, 3): say(*launch(train, world_size=size))"
    launcher = [word.replace("node=2", "node=3") for word in TORCHRUN]
    lines, _ = run(code, *launcher, **SHARED | {"SIM_DEVICES": "2"})
    assert lines.count("sim:0 simccl 2 sim:1 simccl 2 sim:0 simccl 2") == 3


def test_launched_ranks_on_the_cpu_never_open_the_device(run, tmp_path):
    (log := tmp_path / "log").touch()
    lines, said = run("for line in launch(train): say(line)", SIM_DEVICES="1", SIM_LOG=str(log))
    assert lines == ["cpu gloo 1.5"] * 2 and log.read_text() == ""
    assert said.count("set EVERYRANK_SHARE_DEVICES=1") == 1


def test_a_job_with_too_few_devices_says_once_that_it_takes_the_cpu(run):
    lines, said = run(IN_A_JOB, *TORCHRUN, SIM_DEVICES="1")
    assert lines == ["cpu gloo 1.5"] * 2 and said.count("Using the CPU") == 1


def test_the_plugin_runs_a_test_on_a_shared_device(on_sim, tmp_path):
    test = """
import pytest

@pytest.mark.ranks(2)
def test_it(device):
    assert train() in ("cpu gloo 1.5", "sim:0 simccl 1.5") and current_device() == device
"""
    (tmp_path / "test_shared.py").write_text(TRAIN + test)
    done = on_sim("-m", "pytest", "-q", f"--rootdir={tmp_path}", tmp_path, **SHARED)
    assert "2 passed" in done.stdout and "skipped" not in done.stdout, done.stdout


def test_the_doctor_accepts_a_job_that_shares(on_sim):
    done = on_sim(*TORCHRUN, "-m", "everyrank", "doctor", **SHARED)
    assert done.returncode == 0 and "2 ranks on sim with simccl" in done.stdout, done.stdout


def test_a_mesh_needs_no_backend_that_can_split(run):
    code = """
        def row_sum():
            mesh = dist.device_mesh.init_device_mesh("sim", (2, 2))
            total = torch.tensor(dist.get_rank(), device=current_device())
            dist.all_reduce(total, group=mesh.get_group(1))
            return str(total.item())

        say(*launch(row_sum, world_size=4))
    """
    assert run(code, SIM_NO_SPLIT="1")[0] == ["1 1 5 5"]


def test_one_rank_on_a_device_with_no_backend_trains_on_the_cpu(run):
    code = f"say(str(current_device())); say(*launch(train, world_size=1)); {IN_A_JOB}"
    lines, said = run(code, SIM_DEVICES="1", SIM_NO_BACKEND="1")
    assert lines == ["cpu", "cpu gloo 1", "cpu gloo 1"]
    assert "no backend for collectives on sim" in said


@pytest.mark.parametrize(
    ("ranks", "variables", "device", "words"),
    [
        (2, {}, "cpu", ["TRAINING ON THE CPU", "use --nproc 1", "EVERYRANK_SHARE_DEVICES=1"]),
        (2, SHARED, "sim", ["ON A SHARED SIM DEVICE", "use --nproc 1", "timings mean nothing"]),
        (1, {"SIM_NO_BACKEND": "1"}, "cpu", ["TRAINING ON THE CPU", "no backend for collectives"]),
    ],
)
def test_the_trainer_says_where_it_trains(on_sim, tmp_path, ranks, variables, device, words):
    for name in (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"):
        images = (bytes([label]) + random.Random(label).randbytes(3072) for label in range(10))
        (tmp_path / f"{name}.bin").write_bytes(b"".join(images))
    flags = [f"--data={tmp_path}", f"--report={tmp_path / 'report.json'}", f"--nproc={ranks}"]
    variables = {"SIM_DEVICES": "1", "EVERYRANK_CACHE": str(tmp_path / "cache")} | variables
    done = on_sim("-m", "everyrank", "cifar", *flags, **variables)
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "report.json").read_text())["device"] == device
    assert [(done.stdout + done.stderr).count(part) for part in words] == [1] * len(words)
    assert ("--nproc" in done.stdout) == (ranks == 2)
