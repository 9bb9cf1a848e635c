"""The launcher and the pytest plugin, on an accelerator that PyTorch knows only as a plug-in."""

import json

import pytest

SCRIPT = """
import json, os
import torch, torch.distributed as dist
from everyrank._launch.server import prepare_to_fork

# What the server does before it forks must start no runtime, the simulator's or a vendor's.
calls = []
for name in ("_cuda_init", "_cuda_getDeviceCount", "_xpu_init", "_accelerator_getDeviceIndex"):
    if real := getattr(torch._C, name, None):
        setattr(torch._C, name, lambda real=real, name=name: calls.append(name) or real())
if os.fork() == 0:
    prepare_to_fork()
    os.environ["SIM_VISIBLE_DEVICES"] = ""
    print(json.dumps([calls, torch.sim.is_available()]), flush=True)
    os._exit(0)
os.wait()

from everyrank import current_device, launch

def look():
    return str(current_device()), dist.get_backend(), os.getpid()

print(json.dumps([launch(look), launch(look, world_size=3)]))
"""


@pytest.fixture(scope="module")
def launches(on_sim, tmp_path_factory):
    log = tmp_path_factory.mktemp("launches") / "log"
    done = on_sim("-c", SCRIPT, SIM_DEVICES="2", SIM_LOG=log)
    assert done.returncode == 0, done.stderr
    events = {}
    for event in map(json.loads, log.read_text().splitlines()):
        events.setdefault(event.pop("pid"), []).append(event)
    server, (two, three) = map(json.loads, done.stdout.splitlines())
    return {"server": server, "two": two, "three": three, "events": events, "said": done.stderr}


def test_each_rank_binds_its_device_and_then_starts_the_backend(launches):
    for rank, (device, backend, pid) in enumerate(launches["two"]):
        assert (device, backend) == (f"sim:{rank}", "simccl")
        assert launches["events"][pid] == [
            {"event": "open", "device": rank, "by": "bind"},
            {"event": "simccl", "rank": rank, "size": 2},
        ]


def test_too_few_devices_means_the_cpu(launches):
    assert [rank[:2] for rank in launches["three"]] == [["cpu", "gloo"]] * 3
    assert "3 ranks need a sim device each, and there are 2" in launches["said"]


def test_neither_the_server_nor_the_caller_touches_a_device(launches):
    assert launches["server"] == [[], False]
    assert launches["events"].keys() == {pid for *_, pid in launches["two"]}


MARKED = """
import pytest, torch.distributed as dist

@pytest.mark.parametrize("n", [pytest.param(n, marks=pytest.mark.ranks(n)) for n in (1, 2, 3)])
def test_ranks(device, n, request_id):
    on_sim = f"sim:{dist.get_rank()}", dist.get_default_backend_for_device("sim")
    assert (str(device), dist.get_backend()) == (("cpu", "gloo") if "cpu" in request_id else on_sim)

@pytest.fixture
def request_id(request):
    return request.node.name

@pytest.mark.parametrize(
    "n", [pytest.param(n, marks=pytest.mark.min_accelerators(n)) for n in (2, 3)]
)
def test_devices(n):
    pass

@pytest.mark.min_backend_version(nccl=(99,))
def test_another_backend():
    pass
"""
TOO_FEW = "needs 3 sim device(s), and this machine has 2"


@pytest.mark.parametrize(
    ("no_backend", "skips"),
    [("", {}), ("1", {"test_ranks[accelerator-2]": "no backend for collectives on sim"})],
    ids=["simccl", "no backend"],
)
def test_the_plugin_gives_each_rank_a_device_or_skips(suite_on_sim, tmp_path, no_backend, skips):
    (tmp_path / "test_marked.py").write_text(MARKED)
    results = suite_on_sim(tmp_path, SIM_DEVICES="2", SIM_NO_BACKEND=no_backend)
    skips = skips | {"test_ranks[accelerator-3]": TOO_FEW, "test_devices[3]": TOO_FEW}
    assert len(results) == 9 and skips.keys() <= results.keys()
    for name, (outcome, text) in results.items():
        assert outcome == ("skipped" if name in skips else "passed"), f"{name}: {text}"
        assert skips.get(name, "") in text
