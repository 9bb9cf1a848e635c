"""The ladder's rungs, and the command that each names in its docstring."""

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


def command(rung):
    source = examples.path(f"ladder/{rung}.py").read_text(encoding="utf-8")
    return ast.get_docstring(ast.parse(source)).splitlines()[-1].strip()
