"""Fixtures for the tests of ``launch``."""

import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from everyrank._launch import client
from everyrank._launch.processes import is_alive


@pytest.fixture(autouse=True)
def plain(plain_environment):
    """Every test here starts from it."""


_METHODS = ["fork"] * (sys.platform == "linux") + ["spawn"]
_servers = {}


@pytest.fixture(params=[*_METHODS, pytest.param("fresh", marks=pytest.mark.slow)])
def start_method(request, monkeypatch):
    """Run a test under each start method, each with a server that stays warm between tests."""
    if request.param != client.start_method():
        monkeypatch.setenv("EVERYRANK_START_METHOD", request.param)
        monkeypatch.setattr(client, "_client", _servers.get(request.param))
    yield request.param
    _servers[request.param] = client._client


@pytest.fixture
def at_work():
    """Count a server's ranks, less those that wait for the next launch."""
    return lambda: (
        len(psutil.Process(client.connect().process.pid).children()) - client.idle_ranks()
    )


@pytest.fixture
def total():
    """A function to launch. It is nested, so that it travels by value as a notebook's does."""

    def total():
        value = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(value)
        return value.item()

    return total


@pytest.fixture(scope="session")
def survivors():
    """Give processes five seconds to end. Return those that didn't, and end them."""

    def survivors(processes):
        deadline = time.monotonic() + 5
        while (left := list(filter(is_alive, processes))) and time.monotonic() < deadline:
            time.sleep(0.01)
        for process in left:
            process.kill()
        return left

    return survivors
