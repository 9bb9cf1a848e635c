"""``launch`` from a notebook, a gallery page and a script: code that no rank can import."""

import os
import signal
import subprocess
import sys
import textwrap
import time
import types

import psutil
import pytest
from nbformat.v4 import output_from_msg

from everyrank import RankError
from everyrank._launch.processes import is_alive
from tools import kernels

CELLS = {
    "setup": """
        from dataclasses import dataclass
        import torch
        import torch.distributed as dist
        from everyrank import RankError, launch

        torch.ones(64, 64, requires_grad=True).mm(torch.ones(64, 64)).sum().backward()
        torch.accelerator.is_available()
        scale = 10

        @dataclass
        class Point:
            x: int

            def scaled(self):
                return self.x * scale
    """,
    "prints": """
        def hello():
            x = torch.ones(1, requires_grad=True)
            (x * scale).backward()
            dist.all_reduce(x.grad)
            print(dist.get_rank(), x.grad.item())

        _ = launch(hello)
    """,
    "classes": """
        def gather(point):
            everyone = [None, None]
            dist.all_gather_object(everyone, Point(point.x + dist.get_rank()))
            assert all(isinstance(each, Point) for each in [point, *everyone])
            return everyone

        points = launch(gather, Point(1))[1]
        scale = 100
        print(points == [Point(1), Point(2)], points[1].scaled())
    """,
    "redefined": """
        def hello():
            return scale + 1

        print(launch(hello))
    """,
    "helper": """
        def divide(n):
            return 1 / n  # the reader's line
    """,
    "fails": """
        launch(lambda: divide(dist.get_rank() - 1))
    """,
}
CELLS = {name: textwrap.dedent(source).strip() for name, source in CELLS.items()}
PRINTED = {"prints": "0 20.0\n1 20.0\n", "classes": "True 200\n", "redefined": "[101, 101]\n"}
SOURCE = "\n".join(CELLS.values())


# The ranks never return, hold the interpreter lock, and have processes of their own.
STUCK = """
import ctypes, pathlib, subprocess, sys

def stuck():
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    dist.barrier()
    if dist.get_rank() == 0:
        pathlib.Path("stuck").touch()
    ctypes.PyDLL(None).sleep(600)

launch(stuck)
"""


def once_stuck(pid, folder):
    """Wait for the ranks of ``STUCK``, and return the caller's server and all that is below it."""
    deadline = time.monotonic() + 120
    while not (folder / "stuck").exists():
        assert time.monotonic() < deadline and is_alive(psutil.Process(pid))
        time.sleep(0.01)
    (folder / "stuck").unlink()
    [server] = [child for child in psutil.Process(pid).children() if child.children()]
    job = server.children(recursive=True)
    assert len(job) == 4
    return server, job


@pytest.fixture(scope="module", params=["", "spawn"], ids=["default", "spawn"])
def outputs(request, child_environment, tmp_path_factory, survivors):
    """One real kernel runs the cells, is interrupted in a launch, and is killed in another."""
    folder = tmp_path_factory.mktemp("notebook")
    variables = {"TMPDIR": str(folder), "EVERYRANK_START_METHOD": request.param}
    manager = kernels.manager()
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(env=child_environment | variables, cwd=str(folder))
    kernel, pid = manager.client(), manager.provisioner.pid
    kernel.start_channels()

    def run(source):
        messages = []
        kernel.execute_interactive(source, timeout=120, output_hook=messages.append)
        return [output_from_msg(m) for m in messages if m["msg_type"] in ("stream", "error")]

    try:
        kernel.wait_for_ready(120)
        seen = {name: run(source) for name, source in CELLS.items()}

        kernel.execute(STUCK, stop_on_error=False)
        server, job = once_stuck(pid, folder)
        manager.interrupt_kernel()
        reply = kernel.get_shell_msg(timeout=60)["content"]
        seen["interrupt"] = reply.get("ename"), survivors(job), is_alive(server)
        seen["after interrupt"] = run("print(launch(hello))")

        kernel.execute(STUCK)
        server, job = once_stuck(pid, folder)
        psutil.Process(pid).kill()
        seen["kill"] = survivors([server, *job]), list(folder.glob("everyrank-*"))
        return seen
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("name", PRINTED)
def test_notebook_cell(outputs, name):
    assert {output.get("name") for output in outputs[name]} == {"stdout"}, outputs[name]
    assert "".join(output.text for output in outputs[name]) == PRINTED[name]


def test_a_notebooks_error_names_the_cell_and_shows_its_line(outputs):
    [error] = outputs["fails"]
    assert error.ename == "RankError"
    assert "Cell In[5], line 2, in divide\n    return 1 / n  # the reader's line" in error.evalue


def test_a_kernel_interrupt_ends_the_ranks_and_the_next_launch_works(outputs):
    assert outputs["interrupt"] == ("KeyboardInterrupt", [], True)
    assert "".join(output.text for output in outputs["after interrupt"]) == "[101, 101]\n"


def test_a_killed_kernel_leaves_no_process_and_no_file(outputs):
    assert outputs["kill"] == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_script_that_is_ended_leaves_nothing(
    start_method, name, child_environment, tmp_path, survivors
):
    # The forked child holds the server's pipe open, as a DataLoader's worker would.
    source = """
        import os, time
        import torch.distributed as dist
        from everyrank import launch
        from everyrank._launch.client import connect

        connect()
        if os.fork() == 0:
            time.sleep(600)
    """
    variables = {"TMPDIR": str(tmp_path), "EVERYRANK_START_METHOD": start_method}
    caller = subprocess.Popen(
        [sys.executable, "-c", textwrap.dedent(source) + STUCK],
        env=child_environment | variables,
        cwd=tmp_path,
        start_new_session=True,
    )
    try:
        server, job = once_stuck(caller.pid, tmp_path)
        # A terminal sends Ctrl-C to the whole foreground group.
        (os.killpg if name == "SIGINT" else os.kill)(caller.pid, signal.Signals[name])
        assert survivors([server, *job]) == [] and not list(tmp_path.glob("everyrank-*"))
    finally:
        os.killpg(caller.pid, signal.SIGKILL)
        caller.wait()


def test_gallery_code(tmp_path, capsys):
    """Sphinx-Gallery executes cells in a module named ``__main__`` that isn't the real one."""
    page = tmp_path / "lesson.py"
    page.write_text(SOURCE)
    with pytest.raises(RankError, match="the reader's line"):
        exec(compile(SOURCE, page, "exec"), vars(types.ModuleType("__main__")))
    assert capsys.readouterr().out == "".join(PRINTED.values())


def test_a_script_with_no_main_guard(python, tmp_path):
    script, temporary = tmp_path / "script.py", tmp_path / "tmp"
    temporary.mkdir()
    # Python accepts, and ignores, a Path in sys.path.
    preamble = "import pathlib, sys\nsys.path.append(pathlib.Path())\nprint('once')\n"
    script.write_text(preamble + SOURCE)
    [run] = python(script, each=[{"TMPDIR": str(temporary)}])
    assert run.stdout == "once\n" + "".join(PRINTED.values()), run.stderr
    assert run.returncode == 1 and "the reader's line" in run.stderr
    assert not list(temporary.glob("everyrank-*"))
