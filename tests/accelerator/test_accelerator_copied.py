"""The helper as one file in somebody else's project. ``tests/cluster`` adds srun and mpirun."""

import ast
import sys
from pathlib import Path

from everyrank import accelerator


def test_it_imports_only_torch_and_the_standard_library():
    nodes = list(ast.walk(ast.parse(Path(accelerator.__file__).read_text("utf-8"))))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"torch"}


def test_under_torchrun(own_project, python, tmp_path):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = tmp_path / own_project(tmp_path)
    [run] = python("-m", "torch.distributed.run", "--nproc-per-node=2", *meeting, script)
    assert run.returncode == 0, run.stderr
    assert sorted(run.stdout.splitlines()) == [f"rank {r} of 2 on cpu: gradient 1.5" for r in "01"]
