"""The everyrank command, and its doctor."""

import os
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

import everyrank
from everyrank._base.launchers import TORCHRUNS
from everyrank._cli import main
from everyrank._tools.doctor import alone, bounded, devices, job, machine, trial, variables
from everyrank._tools.doctor.compare import merge
from everyrank._tools.doctor.devices import Seen
from everyrank._tools.doctor.report import Report
from everyrank.accelerator import Place


@pytest.fixture(autouse=True)
def clean_shell(monkeypatch):
    for name in list(os.environ):
        if name in TORCHRUNS or re.match("EVERYRANK_|SLURM_|.*_(IFNAME|DEVICES)$", name):
            monkeypatch.delenv(name)
    monkeypatch.setattr(socket, "gethostname", lambda: "localhost")
    yield
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # A job on loopback sets them.
        os.environ.pop(name, None)


@pytest.fixture
def doctor(monkeypatch, capsys):
    def run(*args, real=False, **environ):
        for name, value in environ.items():
            monkeypatch.setenv(name, str(value))
        if not real:
            monkeypatch.setattr(alone, "launch", lambda *_, **__: [summed(3)] * 2)
        return main(["doctor", *args]), " ".join(capsys.readouterr().out.split())

    return run


def summed(total):
    return trial.Result([total], 0.001, "cpu with gloo")


def card(torch="2.14", **changes):
    facts = {"PyTorch": torch, "Python": "3.11"}
    plain = dict(host="a", machine="a", address="127.0.0.1", device="cpu", device_id=None)
    return plain | {"facts": facts, "findings": []} | changes


def python(*args, **environ):
    command = [sys.executable, *args]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=120, env=os.environ | environ
    )


def test_help_and_doctor_work_with_a_broken_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9 is missing')")
    shown = python("-m", "everyrank", "--help", PYTHONPATH=str(tmp_path))
    assert shown.returncode == 0 and "cifar" in shown.stdout and "doctor" in shown.stdout
    checked = python("-m", "everyrank", "doctor", PYTHONPATH=str(tmp_path))
    assert (checked.returncode, checked.stderr) == (1, "")
    assert "PyTorch doesn't import. OSError: libcudnn.so.9" in checked.stdout


@pytest.mark.parametrize("words", ["docter", "doctor --timeout 0", "doctor --timeout nan"])
def test_bad_usage_is_refused(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert words.split()[-1] in capsys.readouterr().err


def test_a_cuda_build_without_a_gpu_is_fine(doctor, monkeypatch):
    monkeypatch.setattr(devices, "look", lambda: Seen("cuda", [], []))
    code, text = doctor(EVERYRANK_DEVICE="cpu")
    assert code == 0 and "which is fine" in text and "No problems" in text


def test_a_stale_job_is_named_and_a_real_all_reduce_still_runs(doctor):
    stale = dict(RANK=1, WORLD_SIZE=4, MASTER_ADDR="127.0.0.1")
    code, text = doctor(real=True, EVERYRANK_DEVICE="cpu", **stale)
    assert code == 1 and "`unset RANK WORLD_SIZE MASTER_ADDR`" in text
    assert "2 ranks on cpu with gloo: the sum is 3" in text
    assert os.environ["RANK"] == "1"


@pytest.mark.parametrize(
    ("environ", "code", "words"),
    [
        ({"MASTER_PORT": 1}, 0, "`unset MASTER_PORT`"),
        ({"RANK": "x", "WORLD_SIZE": 2}, 1, "RANK must be a whole number"),
        ({"GLOO_SOCKET_IFNAME": "absent0"}, 1, "(127.0.0.1)"),
        ({"NCCL_SOCKET_IFNAME": "absent"}, 0, "matches no interface"),
        ({"TMPDIR": f"{__file__}/x"}, 1, "Set TMPDIR"),
        ({"EVERYRANK_DEVICE": "gpu"}, 1, "'gpu' is not a device type"),
        ({"EVERYRANK_START_METHOD": "x"}, 1, "won't work here"),
        ({"EVERYRANK_CIFAR10": f"{__file__}/x"}, 1, "doesn't exist"),
        ({"EVERYRANK_CACHE": f"{__file__}/x"}, 1, "can't be written to"),
        ({"EVERYRANK_DEVCE": "cpu"}, 0, "Did you mean EVERYRANK_DEVICE?"),
    ],
)
def test_variables(doctor, environ, code, words):
    got, text = doctor(**environ)
    assert got == code and words in text


def test_the_doctor_knows_every_variable_that_the_package_reads():
    source = "".join(path.read_text() for path in Path(everyrank.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'(?:get\(|= )"(EVERYRANK_\w+)"', source)) <= set(variables.OWN)


@pytest.mark.parametrize(
    ("seen", "environ", "code", "words"),
    [
        (Seen(None, [], ["T4"]), {}, 1, "has 1 x T4, but"),
        (Seen(None, [], ["T4"]), {"EVERYRANK_DEVICE": "cpu"}, 0, "built without CUDA"),
        (Seen("cuda", [], ["T4"], "470.1", "driver is too old"), {}, 1, "Update the driver"),
        (Seen("cuda", [], ["T4"] * 2), {"CUDA_VISIBLE_DEVICES": ""}, 0, "hiding 2 x T4"),
        (Seen("cuda", [], ["T4"], "580.1", "Error 802"), {}, 1, "can't use 1 x T4. Error 802"),
    ],
)
def test_gpus(doctor, monkeypatch, seen, environ, code, words):
    monkeypatch.setattr(devices, "look", lambda: seen)
    got, text = doctor(**environ)
    assert got == code and words in text


def test_torch_without_distributed(doctor, monkeypatch):
    monkeypatch.setattr(dist, "is_available", lambda: False)
    code, text = doctor()
    assert code == 1 and "has no torch.distributed" in text


def test_a_cramped_machine_with_no_name(doctor, monkeypatch, tmp_path):
    def unknown(*_, **__):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.setattr(machine, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    monkeypatch.setattr("resource.getrlimit", lambda _: (256, 2048))
    code, text = doctor()
    assert code == 0 and "No problems, 3 warnings." in text
    assert "64 MiB free" in text and "ulimit -n 2048" in text and "doesn't resolve" in text


GPU = dict(device="cuda:0", device_id="x")


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (card(), card(), None),
        (card(**GPU), card(**GPU | {"device_id": "y"}), None),
        (card(), card("2.15"), "2.14 on rank 0; 2.15 on rank 1"),
        (card(), card(**GPU), "cpu on rank 0; cuda on rank 1"),
        (card(**GPU), card(**GPU), "shared by ranks 0-1"),
        (card(address="10.0.0.1"), card(machine="b"), "on rank 1 Gloo listens on loopback"),
    ],
)
def test_differences_between_ranks(first, second, words):
    findings = merge({0: first, 1: second}, 2, 1).findings
    assert [(f.level, words in f.what) for f in findings] == [("Problem", True)] * bool(words)


def test_a_wrong_sum_is_a_problem():
    trial.judge(report := Report(), [summed(3), summed(2)])
    assert "rank 1 got [2], not 3" in report.findings[0].what


def confer(ranks, size, reduce):
    store = dist.HashStore()
    with ThreadPoolExecutor(len(ranks)) as pool:
        places = [Place(rank, size, rank, size) for rank in ranks]
        return list(pool.map(lambda place: job.confer(store, place, card(), reduce, 0.5), places))


@pytest.mark.parametrize(("ranks", "missing"), [([0, 1], "ranks 2-3"), ([1, 2, 3], "rank 0")])
def test_a_missing_rank_is_named_once(ranks, missing, capsys):
    assert confer(ranks, 4, None) == [1] * len(ranks)
    assert capsys.readouterr().out.count(f"{missing} didn't arrive") == 1


def test_an_all_reduce_that_hangs_is_given_up(monkeypatch, capsys):
    monkeypatch.setattr(job, "_GRACE", 0.2)
    monkeypatch.setattr(bounded, "_abandoned", [])
    release = threading.Event()
    assert confer([0, 1], 2, lambda _: release.wait(30)) == [1, 1]
    release.set()
    assert "On ranks 0-1: TimeoutError" in " ".join(capsys.readouterr().out.split())


def test_a_rank_that_cannot_connect_says_so_itself(doctor):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port = closed.getsockname()[1]
        place = dict(RANK=1, WORLD_SIZE=2, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        code, text = doctor("--join", "--timeout=0.2", **place)
    assert code == 1 and f"Rank 1 can't meet the others at 127.0.0.1:{port}" in text


def test_a_port_that_is_not_torchruns_is_a_problem(doctor):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    place = dict(RANK=0, WORLD_SIZE=1, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    agent = dict(TORCHELASTIC_RUN_ID="x", TORCHELASTIC_USE_AGENT_STORE="True")
    local = dict(LOCAL_RANK=0, LOCAL_WORLD_SIZE=1, EVERYRANK_DEVICE="cpu")
    code, text = doctor("--timeout=5", **place, **agent, **local)
    assert code == 1 and f"serves the job's store, but not at 127.0.0.1:{port}" in text
    assert "os.environ.setdefault" in text and "1 rank on cpu with gloo" in text


def test_torchrun_gives_one_report():
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    loopback = socket.if_indextoname(1)
    done = python(
        *torchrun, "-m", "everyrank", "doctor", EVERYRANK_DEVICE="cpu", GLOO_SOCKET_IFNAME=loopback
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"^(\d) +\S+ +127.0.0.1 +cpu ", done.stdout, re.M) == ["0", "1"]
    assert done.stdout.count("2 ranks on cpu with gloo: the sum is 3") == 1
