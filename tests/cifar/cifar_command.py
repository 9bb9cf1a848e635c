"""Run the trainer's command on the tiny data set: in this process, or as a process of its own."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import cifar_forms as forms
import pytest
import torch

from everyrank._launch.processes import loopback_interface
from everyrank.cifar._cli import main

FILES = "--data data.tar.gz --report report.json"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVERYRANK_DEVICE", "cpu")
    forms.pack(forms.binary_batches(tmp_path)).rename("data.tar.gz")
    return tmp_path


def sgd(rate, **keys):
    optimizer = {"type": "SGD", "params": {"lr": rate}}
    return {"train_batch_size": 12, "optimizer": optimizer} | keys


def with_config(config):
    Path("config.json").write_text(json.dumps(config))
    return "--deepspeed_config config.json"


def report():
    return json.loads(Path("report.json").read_text(), parse_constant=pytest.fail)


def status(flags):
    return main(f"{FILES} {flags}".split())


def run(flags, config=None, expected=0):
    assert status(f"{flags} {with_config(config) if config else ''}") == expected
    return report()


def weights(name):
    return torch.load(name, weights_only=True)


def assert_identical(name, other):
    torch.testing.assert_close(weights(name), weights(other), rtol=0, atol=0)


@contextmanager
def started(flags, launcher="-m"):
    """The command as a process, with one thread a rank, as in this one. It logs to log.txt."""
    command = [sys.executable, *f"{launcher} everyrank.cifar {FILES} {flags}".split()]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback_interface()}
    with (
        open("log.txt", "w") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()  # Unlike a kill, this lets a launcher stop its ranks.


def finished(flags, launcher="-m", expected=0):
    with started(flags, launcher) as process:
        code = process.wait(timeout=300)
    log = Path("log.txt").read_text()
    assert code == expected, log
    return log
