"""Spawned ranks serve one launch after another, and each launch finds them as new."""

import builtins
import contextvars
import functools
import locale
import logging
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from everyrank import DeadlockError, launch, record
from everyrank._launch import client, limits
from everyrank._launch.server import python_command

pytestmark = [
    pytest.mark.parametrize("start_method", ["spawn"], indirect=True),
    pytest.mark.usefixtures("start_method"),
]


def pids(function=int, size=2):
    return set(launch(lambda: (function(), os.getpid())[1], world_size=size, timeout=300))


def test_no_variable_seed_hook_or_group_reaches_the_next_launch(tmp_path, monkeypatch):
    (tmp_path / "readers_module.py").write_text("seen = []\n")
    monkeypatch.syspath_prepend(tmp_path)

    class Counter:
        calls = 0

    def refuse(*_):
        raise AssertionError("a hook of the launch before")

    def look():
        import readers_module

        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        owners = builtins, torch, sys.modules["__main__"], torch.nn.Module, torch.save, random._inst
        child = subprocess.run(["sh", "-c", "echo $LEFT $PUT"], capture_output=True, text=True)
        return {
            "variables": [hasattr(each, "left") for each in owners],
            "values": (readers_module.seen, Counter.calls, os.environ.get("LEFT"), child.stdout),
            "patched": torch.nn.Linear.extra_repr(model.module),
            "settings": (torch.get_default_dtype(), repr(torch.tensor(1 / 3)), np.geterr()),
            "logging": (logging.getLogger("left").level, len(logging.root.filters)),
            "process": (locale.setlocale(locale.LC_ALL), os.umask(0o022), time.tzname),
            "generator": type(np.random.get_bit_generator()),
            "context": len(contextvars.copy_context()),
            "groups": (len(dist.distributed_c10d._world.pg_map), dist.new_group().group_name),
            "place": (os.getcwd(), sys.path, len(warnings.filters)),
        }

    def litter():
        import readers_module

        for each in builtins, torch, sys.modules["__main__"], torch.nn.Module, torch.save:
            each.left = dist.new_group()
        random._inst.left = Counter.calls = 1
        readers_module.seen.append(1)
        os.environ["LEFT"] = "yes"
        os.putenv("PUT", "yes")
        os.environ["TZ"] = "LEFT+5"
        time.tzset()
        os.umask(0o777)
        locale.setlocale(locale.LC_ALL, "C")
        np.random.set_bit_generator(np.random.PCG64())
        os.chdir(tmp_path)
        sys.path.append("left")
        warnings.simplefilter("error", BytesWarning)
        contextvars.ContextVar("left").set(1)
        torch.nn.Linear.extra_repr = refuse
        torch.nn.modules.module.register_module_forward_hook(refuse)
        register_optimizer_step_pre_hook(refuse)
        torch.set_default_dtype(torch.float64)
        torch.set_printoptions(precision=1)
        np.seterr(all="raise")
        logging.getLogger("left").setLevel(5)
        logging.root.addFilter(refuse)
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(0)

    def draws():
        return random.random(), np.random.rand(), torch.rand(1, dtype=torch.float64).item()

    before, ranks, drawn = launch(look), pids(litter), launch(draws)
    assert launch(look) == before and pids(litter) == ranks
    drawn += launch(draws)
    assert all(len(set(kind)) == 4 for kind in zip(*drawn, strict=True))


def test_sharded_models_on_changing_numbers_of_ranks():
    def train():
        assert torch._C._get_DTensor_sharding_propagator_cache_stats() == (0, 0)
        torch.manual_seed(0)
        model = fully_shard(torch.nn.Linear(4, 4))
        model(torch.ones(4) * dist.get_rank()).sum().backward()
        return os.getpid(), model.weight.grad.full_tensor().mean().item()

    runs = [dict(launch(train, world_size=size)) for size in (2, 1, 2)]
    assert [set(run.values()) for run in runs] == [{0.5}, {0.0}, {0.5}]
    assert runs[0].keys() == runs[2].keys() > runs[1].keys()


def test_reused_ranks_are_recorded_and_explained(total, capsys):
    ranks = pids(functools.partial(print, "first"))
    with record() as timeline:
        assert pids(total) == ranks
    assert [event.name for event in timeline.collectives()] == ["all_reduce"] * 2
    with pytest.raises(DeadlockError, match="all_reduce"):
        launch(lambda: dist.all_reduce(torch.ones(1 + dist.get_rank())))
    assert capsys.readouterr().out == "first\n" * 2
    assert not any(map(psutil.pid_exists, ranks))


@pytest.mark.parametrize(
    "change",
    [
        lambda: torch.set_grad_enabled(False),
        lambda: threading.Thread(target=time.sleep, args=[600], daemon=True).start(),
        lambda: os.open(os.devnull, os.O_RDONLY),
        *(
            pytest.param(change, marks=pytest.mark.slow)
            for change in (
                lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN),
                lambda: socket.setdefaulttimeout(1),
                lambda: torch.set_default_device("meta"),
                lambda: torch.set_float32_matmul_precision("high"),
                lambda: torch.set_flush_denormal(True),
                lambda: torch.autograd.set_detect_anomaly(True),
                lambda: torch.autograd.graph.saved_tensors_hooks(id, id).__enter__(),
                lambda: torch.library.define("left::op", "() -> ()"),
                lambda: subprocess.Popen(["sleep", "600"]),
            )
        ),
    ],
)
def test_a_rank_that_cannot_go_back_is_ended(change):
    [rank] = pids(change, size=1)
    assert not psutil.pid_exists(rank)


def test_a_part_of_torch_that_ended_a_rank_is_imported_by_its_successors():
    def work():
        import torch.utils.benchmark  # noqa: F401

    seen = [pids(work, size=1) for _ in range(client.idle_ranks() + 3)]
    assert seen[0] != seen[-2] == seen[-1]


def test_idle_ranks_count_as_free_memory_and_a_dead_one_is_replaced(total, monkeypatch, survivors):
    ranks = pids()
    with monkeypatch.context() as patch:
        patch.setattr(limits, "available_memory", lambda: 1 << 20)
        assert pids() == ranks
    (victim := psutil.Process(ranks.pop())).kill()
    assert survivors([victim]) == [] and ranks < pids(total)


def test_idle_ranks_end_by_themselves(monkeypatch, survivors):
    def impatient(module, *args):
        *python, code = python_command(module, *args)
        return [
            *python,
            code.replace("main(*", f"sys.modules[{module!r}].IDLE_SECONDS = 1; main(*"),
        ]

    monkeypatch.setattr(client, "python_command", impatient)
    monkeypatch.setattr(client, "_client", None)
    [rank] = map(psutil.Process, pids(size=1))
    assert survivors([rank]) == [] and client._client.is_alive()
