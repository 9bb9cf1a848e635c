"""The debugger and progress bars at a real terminal, in a script and under pytest."""

import subprocess
import sys

import pytest

pexpect = pytest.importorskip("pexpect")

SCRIPT = """
import torch.distributed as dist
from tqdm import trange
from everyrank import launch

def count():
    for step in trange(3, mininterval=0):
        dist.barrier()
    secret = 6 * (dist.get_rank() + 6)
    dist.breakpoint(1)
    return secret

print(launch(count))
"""
TESTS = """
import pytest, torch.distributed as dist

@pytest.mark.ranks(2)
def test_stops():
    secret = 6 * (dist.get_rank() + 6)
    if dist.get_rank() == 1:
        breakpoint()
    dist.barrier()

@pytest.mark.ranks(2)
def test_fails():
    secret = 7 * (dist.get_rank() + 7)
    assert dist.get_rank() == 1
"""


@pytest.fixture
def terminal(child_environment, tmp_path):
    children = []

    def start(source, *words):
        (tmp_path / "test_it.py").write_text(source)
        options = {"cwd": tmp_path, "env": child_environment, "encoding": "utf-8", "timeout": 90}
        children.append(pexpect.spawn(sys.executable, [*words, "test_it.py"], **options))
        return children[-1]

    yield start
    for child in children:
        child.ptyproc.delayafterterminate = 2  # A busy machine takes a while to unload torch.
        child.close(force=True)


def type_at(child, prompt, line):
    child.expect_exact(prompt)
    child.sendline(line)
    return child.before


def test_a_script_has_bars_and_a_prompt(terminal):
    child = terminal(SCRIPT)
    shown = type_at(child, "(Pdb, rank 1) ", "p secret")
    assert "-> return secret" in shown and "\rRank 0: 33%" in shown
    assert shown.count("3/3") >= 2 and all(f"Rank {rank}: 100%" in shown for rank in "01")
    assert "42" in type_at(child, "(Pdb, rank 1) ", "c")
    child.expect_exact("[36, 42]")


def test_pytest_lets_the_debugger_through_its_capture(terminal):
    child = terminal(TESTS, "-m", "pytest", "--pdb")
    assert "-> dist.barrier()" in type_at(child, "(Pdb, rank 1) ", "p secret")
    assert "42" in type_at(child, "(Pdb, rank 1) ", "c")
    assert "AssertionError" in type_at(child, "(Pdb, rank 0) ", "p secret")
    assert "49" in type_at(child, "(Pdb, rank 0) ", "c")
    type_at(child, "(Pdb) ", "c")  # pytest's own, in the caller
    child.expect(r"1 failed.*1 passed")


def test_with_no_terminal_the_error_says_so(child_environment):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=child_environment, stdin=subprocess.PIPE, timeout=90,
        capture_output=True, text=True,
    )  # fmt: skip
    assert done.returncode == 1 and "needs a terminal or a notebook" in done.stderr
