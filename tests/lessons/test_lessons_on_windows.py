"""The parts of lessons that meet something Windows lacks, with that lack imitated."""

import ast
import importlib.util
import multiprocessing
import re
import sys
from types import SimpleNamespace

import pytest
from lesson_parts import borrow

from everyrank import examples
from everyrank._base.lessons import all_lessons, find_lesson
from tools.markdown import cells

pytestmark = pytest.mark.usefixtures("plain_environment")

POSIX_ONLY = re.compile(
    r"fcntl|resource|pwd|grp|termios|pty|SIG(KILL|USR[12]|HUP|ALRM|STOP|CONT|QUIT|CHLD|PIPE)|alarm"
    r"|fork|killpg|setsid|getuid|mkfifo|uname|sched_[gs]etaffinity|getloadavg|AF_UNIX|HashStore"
    r"|/(proc|dev|tmp)\b.*"
)


def posix_only(source):
    """Return the modules, attributes and paths in a program that Windows doesn't have."""
    words = []
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(attr=word) | ast.alias(name=word) | ast.ImportFrom(module=word):
                words.append(word)
            case ast.Constant(value=str(word)) if word.startswith("/"):
                words.append(word)
    return sorted(filter(POSIX_ONLY.fullmatch, words))


def test_the_search_for_what_windows_lacks():
    source = "import resource, os\nos.kill(0, signal.SIGKILL)\nopen('/proc/1')\nuse('fork')"
    assert posix_only(source) == ["/proc/1", "SIGKILL", "resource"]


@pytest.mark.parametrize("name", all_lessons())
def test_a_lesson_names_nothing_that_windows_lacks(name):
    assert posix_only(find_lesson(name).read()) == []


def code_cells(lesson, first, count=1):
    """Return ``count`` cells of code, from the one that contains ``first``."""
    code = [source for kind, source in cells(find_lesson(lesson)) if kind == "code"]
    [start] = [number for number, source in enumerate(code) if first in source]
    return "\n".join(code[start : start + count])


@pytest.mark.parametrize(("lesson", "count"), [("hangs", 1), ("fault_tolerance", 3)])
def test_a_job_that_torchrun_would_have_to_stop_is_left_to_wsl(lesson, count, monkeypatch, capsys):
    """There it sends only Ctrl-C, which a rank that waits inside Gloo doesn't notice."""
    code = code_cells(lesson, "--roll-call" if lesson == "hangs" else "--max-restarts", count)
    # Import first, for this platform.
    names, job = borrow(lesson, "evidence"), examples.load("resumable.py")
    names["examples"] = SimpleNamespace(load=lambda name: job)  # With this, nothing can be started.
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        exec(code, names)
    if "scratch" in names:
        names["scratch"].cleanup()
    [sentence] = capsys.readouterr().out.splitlines()
    assert "WSL" in sentence


@pytest.mark.parametrize(("platform", "advice"), [("win32", "WSL"), ("darwin", "pip install")])
def test_without_deepspeed_its_lesson_ends_with_advice_that_works(platform, advice, monkeypatch):
    code = code_cells("real_deepspeed", "find_spec")
    with monkeypatch.context() as elsewhere, pytest.raises(SystemExit, match=advice):
        elsewhere.setattr(sys, "platform", platform)
        elsewhere.setattr(importlib.util, "find_spec", lambda name: None)
        exec(code, {})


def test_a_stream_is_split_without_fork(monkeypatch, capsys):
    monkeypatch.setattr(multiprocessing, "get_all_start_methods", lambda: ["spawn"])
    body = ast.parse(find_lesson("data_and_evaluation").read()).body
    imports = [ast.unparse(node) for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
    code = code_cells("data_and_evaluation", "CAN_FORK", 2)
    exec("\n".join([*imports, code]), {"__name__": "__main__"})
    assert "split by nothing: 2\n" in capsys.readouterr().out


def test_threads_catch_their_bugs_without_a_hash_store(tmp_path):
    (tmp_path / "conftest.py").write_text("import torch\ndel torch.distributed.HashStore\n")
    planted = examples.path("device_tests/test_planted_bugs.py")
    (tmp_path / planted.name).write_bytes(planted.read_bytes())
    output = examples.run("pytest -v --tb=no -k two_threads", tmp_path, status=1)
    outcomes = dict(re.findall(r"test_two_threads\[(.+)\] (PASSED|FAILED|ERROR)", output))
    assert outcomes.pop("no bug") == "PASSED"
    caught = {bug for bug, outcome in outcomes.items() if outcome != "PASSED"}
    assert caught == {"rows not gathered", "divides by own rows"}
