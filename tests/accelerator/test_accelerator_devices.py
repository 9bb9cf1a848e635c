"""The choice of device and backend. PyTorch's answers are simulated; its tables are real."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from everyrank import current_device, init_distributed, launch
from everyrank.accelerator import ALONE, Place, Setup, check_same_device, decide, say_once
from tools import devices

CPU = torch.device("cpu")
SECOND_OF_TWO = Place(1, 2, 1, 2)


@pytest.fixture
def machine(monkeypatch):
    """Have PyTorch report a vendor's devices, which is all that ``decide`` may ask about."""
    monkeypatch.delenv("EVERYRANK_DEVICE")
    say_once.cache_clear()

    def machine(built, count, backends=("nccl", "xccl")):
        device = built and torch.device(built)
        answers = {
            "current_accelerator": lambda check_available=False: (
                device if count or not check_available else None
            ),
            "is_available": lambda: count > 0,
            "device_count": lambda: count,
            "current_device_index": lambda: 0,
        }
        for name, function in answers.items():
            monkeypatch.setattr(torch.accelerator, name, function)
        monkeypatch.setattr(dist, "is_backend_available", ("gloo", *backends).__contains__)

    yield machine
    say_once.cache_clear()


@pytest.mark.parametrize(("kind", "backend"), [("cuda", "nccl"), ("xpu", "xccl")])
@pytest.mark.parametrize("asked", [False, True])
def test_the_local_rank_picks_the_device_and_that_the_backend(machine, kind, backend, asked):
    machine(kind, count=4)
    place = {"RANK": "13", "WORLD_SIZE": "16", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
    setup = decide(Place(13, 16, 1, 4), kind if asked else None)
    assert setup == Setup(torch.device(kind, 1), backend, place)


def test_mps_trains_alone(machine):
    machine("mps", count=1)
    assert decide(ALONE)[:2] == (torch.device("mps", 0), "gloo")


NO_ACCELERATOR = {
    "none": ((None, 0), "cuda", "has no cuda accelerator"),
    "built but absent": (("cuda", 0), "cuda", "finds no cuda device"),
}
UNUSABLE = {
    "too few": (("cuda", 1), "cuda", "2 ranks need a cuda device each and this machine has 1"),
    "mps": (("mps", 1), "mps", "no backend for collectives on mps"),
    "built without nccl": (("cuda", 2, ()), "cuda", "no backend for collectives on cuda"),
}
EITHER = NO_ACCELERATOR | UNUSABLE


@pytest.mark.parametrize("name", EITHER)
def test_the_cpu_is_used(machine, name):
    machine(*EITHER[name][0])
    assert decide(SECOND_OF_TWO)[:2] == (CPU, "gloo")


@pytest.mark.parametrize("name", EITHER)
def test_launch_gives_the_reason_once(machine, name, capsys):
    setup, _, reason = EITHER[name]
    machine(*setup)
    assert launch(current_device) == launch(current_device) == [CPU, CPU]
    said = capsys.readouterr().err
    assert said.count(reason) == 1 if name in UNUSABLE else said == ""


@pytest.mark.parametrize("name", EITHER)
def test_a_device_that_was_asked_for_is_never_replaced(machine, monkeypatch, name):
    setup, kind, reason = EITHER[name]
    machine(*setup)
    with pytest.raises(RuntimeError, match=f"device='{kind}' was asked for.*{reason}"):
        launch(int, device=kind)
    monkeypatch.setenv("EVERYRANK_DEVICE", kind)
    with pytest.raises(RuntimeError, match=f"EVERYRANK_DEVICE={kind} was asked for.*{reason}"):
        decide(SECOND_OF_TWO)


def test_the_argument_beats_the_variable(machine, monkeypatch):
    machine("cuda", count=2)
    monkeypatch.setenv("EVERYRANK_DEVICE", "cuda")
    assert init_distributed(CPU) == CPU and dist.get_backend() == "gloo"


def test_an_existing_group_is_kept_unless_another_device_is_asked_for(machine):
    machine("cuda", count=1)
    assert init_distributed("cpu") == CPU
    group = dist.group.WORLD
    assert init_distributed() == CPU and dist.group.WORLD is group
    with pytest.raises(RuntimeError, match="already exists, on cpu"):
        init_distributed("cuda")


def test_current_device_follows_a_group_made_by_hand(machine, monkeypatch):
    machine("cuda", count=1)
    assert current_device() == torch.device("cuda", 0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert current_device() == CPU
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cpu:gloo,cuda:nccl")
    assert current_device() == torch.device("cuda", 0)


def test_alone_the_group_has_one_rank():
    assert (init_distributed(), dist.get_world_size()) == (CPU, 1)


def test_a_collective_waits_no_longer_than_the_timeout(tmp_path):
    def wait_in_vain():
        dist.barrier()
        dist.destroy_process_group()
        init_distributed(timeout=2)
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="Timed out waiting 2000ms"):
                dist.recv(torch.ones(1), 1)
            (tmp_path / "gave up").touch()
        while not (tmp_path / "gave up").exists():
            time.sleep(0.01)

    launch(wait_in_vain, explain=False, timeout=60)


def test_machines_that_choose_differently_all_fail():
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as pool:
        checks = [
            pool.submit(
                check_same_device, Place(rank, 3, 0, 1), Setup(torch.device(kind), "", {}), store
            )
            for rank, kind in enumerate(["cuda", "cpu", "cuda"])
        ]
    assert all("EVERYRANK_DEVICE=cpu" in str(check.exception()) for check in checks)
    assert "Rank 1 chose cpu, as only 1 of" in str(checks[1].exception())


@pytest.mark.parametrize(
    ("built", "count", "kind", "said"),
    [
        ("cuda", 0, None, ": device cpu, backend gloo"),
        ("cuda", 2, "cuda", "cuda, backend nccl for up to 2 rank(s); for more, device cpu"),
        ("xpu", 4, "xpu", "xpu, backend xccl for up to 4 rank(s)"),
        ("mps", 1, "mps", "mps for one rank; for more, device cpu, backend gloo"),
    ],
)
def test_the_test_run_names_its_device_and_backend(machine, monkeypatch, built, count, kind, said):
    machine(built, count)
    assert devices.accelerator() == kind and said in devices.describe()
    monkeypatch.setenv("EVERYRANK_DEVICE", "cpu")
    assert devices.accelerator() is None
    assert devices.describe().endswith(": device cpu, backend gloo")
