"""The ladder's rungs, the command that each names in its docstring, and a stricter run."""

import ast

from everyrank import examples

RUNGS = (
    "one_device",
    "ddp",
    "fsdp",
    "tensor_parallel",
    "pipeline_parallel",
    "context_parallel",
    "together",
)
WITH_SGD = """
import functools, runpy, sys, torch
torch.optim.AdamW = functools.partial(torch.optim.SGD, momentum=0.5, **{options!r})
del sys.argv[0]
sys.path.insert(0, {folder!r})
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_with_sgd(words, ranks, folder, **options):
    """Run a script of the ladder on the CPU, with SGD, since Adam hides a gradient's scale."""
    program = WITH_SGD.format(folder=str(examples.path("ladder")), options=options)
    (folder / "with_sgd.py").write_text(program)
    start = f"EVERYRANK_DEVICE=cpu torchrun --standalone --nproc-per-node {ranks}"
    return examples.run(f"{start} with_sgd.py {words}", folder)


def command(rung):
    source = examples.path(f"ladder/{rung}.py").read_text(encoding="utf-8")
    return ast.get_docstring(ast.parse(source)).splitlines()[-1].strip()
