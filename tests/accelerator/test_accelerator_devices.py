"""The choice of device and backend. PyTorch's answers are simulated; its tables are real."""

import os
import runpy
import time
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from everyrank import accelerator, current_device, examples, init_distributed, launch
from everyrank._launch.devices import ALONE, Setup, decide, say_once
from everyrank.accelerator import Place, choose_device, find_place
from tools import devices

CPU = torch.device("cpu")
SECOND_OF_TWO = Place(1, 2, 1, 2)


@pytest.fixture
def machine(monkeypatch):
    """Have PyTorch report a vendor's devices, which is all that ``decide`` may ask about."""
    monkeypatch.delenv("EVERYRANK_DEVICE")
    say_once.cache_clear()

    def machine(built, count, backends=("nccl", "xccl"), chip=(9, 0), kernels="sm_75 sm_90"):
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
        gpu = SimpleNamespace(name="GPU", major=chip[0], minor=chip[1], total_memory=4 << 30)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: kernels.split())
        monkeypatch.setattr(dist, "is_backend_available", ("gloo", *backends).__contains__)

    yield machine
    say_once.cache_clear()


@pytest.mark.parametrize(("kind", "backend"), [("cuda", "nccl"), ("xpu", "xccl")])
@pytest.mark.parametrize("asked", [False, True])
def test_the_local_rank_picks_the_device_and_that_the_backend(machine, kind, backend, asked):
    machine(kind, count=4)
    place = {"RANK": "13", "WORLD_SIZE": "16", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
    setup = decide(Place(13, 16, 1, 4), kind if asked else None)
    assert setup == Setup(torch.device(kind, 1), place, {})
    assert accelerator.collective_backend(kind) == backend


def test_mps_is_only_for_a_lone_rank_that_asks_for_it(machine):
    machine("mps", count=1)
    assert current_device() == decide(ALONE).device == CPU
    assert "no backend for collectives" in decide(ALONE).note
    assert decide(ALONE, "mps").device == torch.device("mps", 0)


@pytest.mark.parametrize(
    ("chip", "kernels", "runs"),
    [
        ((7, 0), "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120", False),  # V100
        ((6, 0), "sm_50 sm_60 sm_70", True),  # P100
        ((8, 9), "sm_75 sm_86 sm_90a", True),  # RTX 4090
        ((12, 0), "sm_80 sm_90", False),  # RTX 5090
        ((12, 0), "sm_80 compute_90", True),
        ((9, 4), "gfx90a gfx942", True),  # ROCm
    ],
)
def test_a_gpu_is_used_only_if_the_build_has_kernels_for_it(machine, chip, kernels, runs):
    machine("cuda", count=1, chip=chip, kernels=kernels)
    assert decide(ALONE).device.type == ["cpu", "cuda"][runs]


def test_ranks_that_share_take_turns_at_the_devices_and_pose_as_machines(machine, monkeypatch):
    machine("cuda", count=2)
    monkeypatch.setenv("EVERYRANK_SHARE_DEVICES", "1")
    setups = [decide(Place(rank, 5, rank, 5)) for rank in range(5)]
    assert [setup.device.index for setup in setups] == [0, 1, 0, 1, 0]
    assert len({setup.environ["NCCL_HOSTID"] for setup in setups}) == 5
    assert setups[0].environ["NCCL_SOCKET_IFNAME"] == "lo"
    assert "NCCL_SOCKET_IFNAME" not in decide(Place(0, 10, 0, 5)).environ
    assert decide(SECOND_OF_TWO) == Setup(torch.device("cuda", 1), SECOND_OF_TWO.variables(), {})
    assert decide(Place(0, 8, 0, 8)).device.type == "cuda"
    with pytest.raises(RuntimeError, match=r"9 ranks can't share 2 cuda .* room for 8"):
        decide(Place(0, 9, 0, 9))
    monkeypatch.setenv("EVERYRANK_SHARE_DEVICES", "yes")
    with pytest.raises(ValueError, match="must be 1 or 0, not 'yes'"):
        decide(Place(0, 3, 0, 3))


@pytest.mark.parametrize("hip", [None, "7.0"])
def test_falling_back_to_the_cpu_hides_the_gpu_before_its_driver_starts(machine, monkeypatch, hip):
    machine("cuda", count=1)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: pytest.fail("it was started"))
    names = ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"][: 1 + bool(hip)]
    assert decide(SECOND_OF_TWO).mask == dict.fromkeys(names, "-1")
    assert "EVERYRANK_SHARE_DEVICES=1" in decide(SECOND_OF_TWO).note


NO_ACCELERATOR = {
    "none": ((None, 0), "cuda", "no such device"),
    "built but absent": (("cuda", 0), "cuda", "no such device"),
}
UNUSABLE = {
    "too few": (("cuda", 1), "cuda", "2 ranks need a cuda device each, and there are 1"),
    "too old": (("cuda", 2, ["nccl"], (7, 0)), "cuda", "has no kernels for the GPU"),
    "mps": (("mps", 1), "mps", "no backend for collectives on mps"),
    "built without nccl": (("cuda", 2, ()), "cuda", "no backend for collectives on cuda"),
}
EITHER = NO_ACCELERATOR | UNUSABLE


@pytest.mark.parametrize("name", EITHER)
def test_the_cpu_is_used(machine, name):
    machine(*EITHER[name][0])
    assert decide(SECOND_OF_TWO).device == CPU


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
    with pytest.raises(RuntimeError, match=reason):
        launch(int, device=kind)
    monkeypatch.setenv("EVERYRANK_DEVICE", kind)
    with pytest.raises(RuntimeError, match=reason):
        decide(SECOND_OF_TWO)


def as_rank(monkeypatch, variables):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))


EIGHT_HERE = "RANK=0 WORLD_SIZE=8 LOCAL_RANK=0 LOCAL_WORLD_SIZE=8"


@pytest.mark.parametrize("variables", ["", EIGHT_HERE])
def test_gpus_that_are_counted_but_do_not_start_are_an_error(machine, monkeypatch, variables):
    machine("cuda", count=8)
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    as_rank(monkeypatch, variables)
    with pytest.raises(RuntimeError, match=r"counts 8 cuda .* can't start.*EVERYRANK_DEVICE=cpu"):
        init_distributed()
    monkeypatch.setenv("EVERYRANK_DEVICE", "cpu")
    assert decide(find_place() or ALONE).device == CPU


@pytest.mark.parametrize("where", ["SLURM_JOB_ID=7", "PBS_JOBID=7.pbs", "WORLD_SIZE=16"])
@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        (("cuda", 7), "8 ranks need a cuda device each, and there are 7"),
        (("cuda", 8, ["nccl"], (7, 0)), "has no kernels for the GPU"),
    ],
)
def test_only_ones_own_machine_falls_back_to_the_cpu(machine, monkeypatch, setup, reason, where):
    machine(*setup)
    as_rank(monkeypatch, EIGHT_HERE)
    assert decide(find_place()).device == CPU and reason in decide(find_place()).note
    as_rank(monkeypatch, where)
    with pytest.raises(RuntimeError, match=f"{reason}.*EVERYRANK_DEVICE=cpu"):
        decide(find_place())


@pytest.mark.parametrize("setup", [("cuda", 0), ("mps", 1)])
def test_a_cluster_with_nothing_better_uses_the_cpu(machine, setup):
    machine(*setup)
    assert decide(Place(0, 16, 0, 8, scheduled=True)).device == CPU


@pytest.mark.parametrize("asked", [None, "cuda:0"])
def test_a_task_that_sees_one_gpu_takes_it_and_keeps_its_local_rank(machine, monkeypatch, asked):
    machine("cuda", count=1)
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "1")
    setup = decide(task := Place(3, 4, 3, 4, scheduled=True), asked)
    assert setup.device == torch.device("cuda", 0) and "--gpu-bind=none" in setup.note
    assert (setup.environ["LOCAL_RANK"], setup.environ["LOCAL_WORLD_SIZE"]) == ("3", "4")
    machine("cuda", count=4)
    assert choose_device(task, None) == (torch.device("cuda", 3), "")


def test_the_helper_leaves_sharing_and_hiding_to_the_launcher(machine, monkeypatch, capsys):
    machine("cuda", count=1)
    as_rank(monkeypatch, "RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 EVERYRANK_SHARE_DEVICES=1")
    monkeypatch.setattr(accelerator, "meet", lambda *_: None)
    monkeypatch.setattr(accelerator, "join_group", lambda *_: None)
    before = dict(os.environ)
    assert init_distributed() == CPU and os.environ == before
    assert "Using the CPU. 2 ranks need a cuda device each" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setup", "expected"),
    [(("mps", 1), "cpu gloo"), (("cuda", 1, ()), "cpu gloo"), (("cuda", 1), "cuda:0 nccl")],
    ids=["macOS", "Windows", "Linux"],
)
def test_hello_ddp_takes_only_a_device_that_has_collectives(machine, monkeypatch, setup, expected):
    machine(*setup)
    as_rank(monkeypatch, "LOCAL_RANK=0 LOCAL_WORLD_SIZE=1")
    backends = []
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **_: backends.append(backend))
    device = runpy.run_path(str(examples.path("hello_ddp.py")))["setup"]()
    assert f"{device} {backends[0]}" == expected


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


@pytest.mark.parametrize(
    ("built", "count", "kind", "said"),
    [
        ("cuda", 0, None, ": device cpu, backend gloo"),
        ("cuda", 2, "cuda", "cuda, backend nccl for up to 2 rank(s); for more, device cpu"),
        ("xpu", 4, "xpu", "xpu, backend xccl for up to 4 rank(s)"),
        ("mps", 1, None, ": device cpu, backend gloo"),
    ],
)
def test_the_test_run_names_its_device_and_backend(machine, monkeypatch, built, count, kind, said):
    machine(built, count)
    assert devices.accelerator() == kind and said in devices.describe()
    monkeypatch.setenv("EVERYRANK_DEVICE", "cpu")
    assert devices.accelerator() is None
    assert devices.describe().endswith(": device cpu, backend gloo")
