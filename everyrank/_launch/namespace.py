"""What a session's ranks run: code in the variables that they keep, as a notebook's kernel does."""

import ast
import linecache
import sys
from types import CodeType
from typing import Any, NamedTuple

from everyrank._launch import agreement
from everyrank._launch.output import displays

_LAST = "<last expression>"
_shown: Any = None
"""The last cell's value, until the next cell, in case the caller asks where it differs."""


class Shown(NamedTuple):
    data: dict[str, Any]
    metadata: dict[str, Any]
    digests: list[bytes] | None


def _variables() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def compile_cell(source: str, name: str) -> CodeType:
    """The code stores its last expression. It is one piece, so that a debugger sees one frame."""
    tree = ast.parse(source, name)
    if tree.body and isinstance(last := tree.body[-1], ast.Expr) and source.rstrip()[-1] != ";":
        stored = ast.Assign([ast.Name(_LAST, ast.Store())], last.value)
        tree.body[-1] = ast.fix_missing_locations(ast.copy_location(stored, last))
    return compile(tree, name, "exec", dont_inherit=True)


def evaluate(source: str, name: str) -> Any:
    linecache.cache[name] = (len(source), None, f"{source}\n".splitlines(keepends=True), name)
    exec(compile_cell(source, name), _variables())
    return _variables().pop(_LAST, None)


def run_cell(source: str, name: str, compared: bool) -> Shown | None:
    """Describe the last expression. The value itself may be large, or tied to the rank."""
    global _shown
    _shown = None
    try:
        if (value := evaluate(source, name)) is None:
            return None
        data, metadata = displays.formats(value)
        if displays.is_figure(value):
            if pyplot := sys.modules.get("matplotlib.pyplot"):
                pyplot.close(value)  # Or it would be shown twice.
            value = None  # Its picture is all that there is to compare.
    finally:
        displays.show_open_figures()
    _shown = value
    return Shown(displays.as_text(data), metadata, agreement.digests(value) if compared else None)


def part_of_shown(index: int) -> agreement.Part:
    return agreement.part(_shown, index)


def assign(values: dict[str, Any]) -> None:
    _variables().update(values)


def look_up(name: str) -> Any:
    if name not in _variables():
        raise NameError(f"name {name!r} is not defined")
    return _variables()[name]
