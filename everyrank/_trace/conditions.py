"""Read from a file's source what decides whether one of its lines is reached."""

import ast
import functools
import linecache
from collections.abc import Iterator

from everyrank._trace.records import Guard

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


@functools.lru_cache(1024)
def guards_of(file: str, line: int) -> tuple[Guard, ...]:
    """Return them from the outside in, as far as they are in the line's own function."""
    guards: list[Guard] = []
    node: ast.AST | None = _tree(file)
    while node is not None:
        if isinstance(node, _FUNCTIONS):
            guards = []
        inner = _child_at(node, line)
        for _, block in ast.iter_fields(node):
            if inner is block or (isinstance(block, list) and inner in block):
                guards += _entering(node, block)
                if isinstance(inner, ast.stmt) and isinstance(block, list):
                    at = block.index(inner)
                    guards += _jumps(block[:at], "skip", (ast.Return, ast.Continue, ast.Break))
                    if isinstance(node, _LOOPS):
                        guards += _jumps(block[at:], "leave", (ast.Return, ast.Break))
        node = inner
    return tuple(guards)


@functools.lru_cache(16)
def _tree(file: str) -> ast.AST | None:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # A cell may use IPython's syntax.
        return None


def _child_at(node: ast.AST, line: int) -> ast.AST | None:
    """Where several parts share the line, only statements are told apart: the last is taken."""
    found = [
        child
        for child in ast.iter_child_nodes(node)
        if getattr(child, "lineno", line + 1) <= line <= getattr(child, "end_lineno", 0)
    ]
    if len(found) > 1 and not isinstance(found[-1], ast.stmt):
        return None
    return found[-1] if found else None


def _entering(node: ast.AST, block: object) -> Iterator[Guard]:
    if isinstance(node, ast.If) and block is not node.test:
        if "__name__" not in (test := ast.unparse(node.test)):
            yield Guard("if" if block is node.body else "else", node.lineno, f"if {test}")
    elif isinstance(node, ast.Expr | ast.Assign | ast.Return) and block is node.value:
        if isinstance(node.value, ast.IfExp):  # The line doesn't say which side was taken.
            yield Guard("either", node.lineno, f"if {ast.unparse(node.value.test)}")
    elif isinstance(node, ast.While) and block is node.body:
        yield Guard("loop", node.lineno, f"while {ast.unparse(node.test)}")
    elif isinstance(node, ast.For | ast.AsyncFor) and block is node.body:
        text = f"for {ast.unparse(node.target)} in {ast.unparse(node.iter)}"
        names = {part.id for part in ast.walk(node.iter) if isinstance(part, ast.Name)}
        yield Guard("loop" if names - {"range"} else "fixed loop", node.lineno, text)
    elif isinstance(node, ast.Try) and block is node.body:
        for handler in node.handlers:
            if not isinstance(handler.body[-1], ast.Raise):
                yield Guard("caught", handler.lineno, _handler(handler))
    elif isinstance(node, ast.ExceptHandler) and block is node.body:
        yield Guard("if", node.lineno, _handler(node))


def _handler(node: ast.ExceptHandler) -> str:
    return f"except {ast.unparse(node.type)}" if node.type else "except"


def _jumps(block: list[ast.stmt], kind: str, jumps: tuple[type, ...]) -> Iterator[Guard]:
    """Find the innermost conditions under which these statements jump past what follows."""
    for node in block:
        if isinstance(node, _LOOPS):
            yield from _jumps(node.body, kind, (ast.Return,))
        elif isinstance(node, ast.If | ast.Try | ast.With):
            handlers = getattr(node, "handlers", [])
            for part in (node.body, getattr(node, "orelse", []), *(h.body for h in handlers)):
                yield from _jumps(part, kind, jumps)
            if isinstance(node, ast.If) and any(
                isinstance(each, jumps) for each in node.body + node.orelse
            ):
                yield Guard(kind, node.lineno, f"if {ast.unparse(node.test)}")
            for handler in handlers:
                if any(isinstance(each, jumps) for each in handler.body):
                    yield Guard(kind, handler.lineno, _handler(handler))
