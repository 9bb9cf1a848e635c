"""What a session's ranks run: code in the variables that they keep, as a notebook's kernel does."""

import ast
import linecache
import sys
from typing import Any

from everyrank._launch.output import displays


def _variables() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def compile_cell(source: str, name: str) -> tuple[Any, Any]:
    """Return the code of the statements, and of the last expression if there is one to show."""
    tree, last = ast.parse(source, name), None
    if tree.body and isinstance(tree.body[-1], ast.Expr) and not source.rstrip().endswith(";"):
        last = compile(ast.Expression(tree.body[-1].value), name, "eval", dont_inherit=True)
        tree.body.pop()
    return compile(tree, name, "exec", dont_inherit=True), last


def evaluate(source: str, name: str) -> Any:
    linecache.cache[name] = (len(source), None, f"{source}\n".splitlines(keepends=True), name)
    statements, last = compile_cell(source, name)
    exec(statements, _variables())
    return None if last is None else eval(last, _variables())


def run_cell(source: str, name: str) -> tuple[dict[str, Any], dict[str, Any]] | None:
    """Return how the last expression looks. The value itself may be large, or tied to the rank."""
    try:
        value = evaluate(source, name)
        looks = None if value is None else displays.formats(value)
        if (pyplot := sys.modules.get("matplotlib.pyplot")) and isinstance(value, pyplot.Figure):
            pyplot.close(value)  # Or it would be shown twice.
    finally:
        displays.show_open_figures()
    return looks and (displays.as_text(looks[0]), looks[1])


def assign(values: dict[str, Any]) -> None:
    _variables().update(values)


def look_up(name: str) -> Any:
    if name not in _variables():
        raise NameError(f"name {name!r} is not defined")
    return _variables()[name]
