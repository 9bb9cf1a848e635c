"""How the ranks of `watch --nproc` and `compare` are stopped."""

import functools
import os
import signal
import socket
import subprocess
import sys

import pytest

from everyrank._launch import scripts

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="signals")

PRELUDE = """
import os, pathlib, signal, sys, time
rank = os.environ["RANK"]
def ready():
    pathlib.Path(rank).touch()
    time.sleep(600)
"""
# Rank 1 fails at the signal. Rank 0 saves, for longer than a failure alone would allow it.
SAVES = """
def save(*_):
    time.sleep(1)
    with open("saved", "a") as file:
        file.write("once")
    sys.exit()
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_DFL if rank == "1" else save)
ready()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scripts, "_GRACE_SECONDS", 0.1)

    def run(code, when_ready=bool, patience=None, session=True):
        actions = [when_ready]

        def until():
            ready = all((tmp_path / rank).exists() for rank in "01")
            return bool(ready and actions and actions.pop()())

        environ = dict(os.environ, TORCH_ELASTIC_SHUTDOWN_TIMEOUT=patience or "")
        start = functools.partial(subprocess.Popen, start_new_session=session)
        return scripts.run_ranks([sys.executable, "-c", PRELUDE + code], environ, 2, until, start)

    return run


@pytest.mark.parametrize(
    ("number", "session"), [(signal.SIGINT, True), (signal.SIGTERM, True), (signal.SIGTERM, False)]
)
def test_a_signal_reaches_each_rank_once_and_a_save_may_finish(run, tmp_path, number, session):
    assert run(SAVES, lambda: signal.raise_signal(number), session=session) == 128 + number
    assert (tmp_path / "saved").read_text() == "once"


def test_ranks_get_as_long_as_under_torchrun():
    from torch.distributed.elastic.multiprocessing.api import PContext

    assert PContext.close.__defaults__[-1] == scripts._shutdown_seconds({})
    with pytest.raises(SystemExit, match="whole number of seconds, not soon"):
        scripts._shutdown_seconds({"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "soon"})


def test_a_rank_that_must_be_killed_is_named(run, capsys):
    code = "signal.signal(signal.SIGTERM, signal.SIG_IGN); ready()"
    assert run(code, lambda: signal.raise_signal(signal.SIGTERM), patience="1") == 143
    assert "Killing ranks 0 and 1, still running 1 s after SIGTERM" in capsys.readouterr().err


def test_after_a_failure_the_others_are_asked_to_stop(run, tmp_path, capsys):
    dies = """
while rank == "1":
    if os.path.exists("0"):
        os.kill(os.getpid(), signal.SIGKILL)
"""
    assert run(dies + SAVES) == 128 + signal.SIGKILL
    said = capsys.readouterr().err
    assert "Rank 1 was killed by SIGKILL" in said and "SIGTERM goes to rank 0" in said
    assert (tmp_path / "saved").exists()


def test_ranks_that_are_no_longer_needed_end_at_once_and_before_the_store(run, monkeypatch):
    kill, codes = scripts._kill, []

    def kill_and_connect(ranks):
        kill(ranks)
        codes.extend(process.poll() for process in ranks)
        socket.create_connection(("127.0.0.1", ports[0])).close()

    ports, as_torchrun = [], scripts._as_torchrun
    monkeypatch.setattr(scripts, "_as_torchrun", lambda n, p: ports.append(p) or as_torchrun(n, p))
    monkeypatch.setattr(scripts, "_kill", kill_and_connect)
    assert run(SAVES, lambda: True) == 0 and codes == [-signal.SIGKILL] * 2
