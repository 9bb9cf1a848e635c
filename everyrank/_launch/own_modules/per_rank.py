"""Find, in a module's text, the variables that it derives from its rank or its device.

Such a variable, like ``RANK = int(os.environ.get("RANK", 0))``, differs from the caller's although
nobody has changed it. Taking the caller's would make every rank believe that it is rank 0.
"""

import ast
import warnings
from collections.abc import Iterator
from typing import Any

# Environment variables, functions and classes whose answer depends on the process that asks.
_QUESTIONS = {
    *("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "CUDA_VISIBLE_DEVICES", "getpid"),
    *("get_rank", "get_node_local_rank", "get_world_size", "is_initialized", "init_device_mesh"),
    *("init_distributed", "current_device", "cuda", "xpu", "accelerator"),
    *("Accelerator", "PartialState", "Fabric"),
}
_RUN_BY_A_CALL = ("__init__", "__post_init__", "__new__")
_Function = ast.FunctionDef | ast.AsyncFunctionDef

Target = tuple[Any, ...]
"""A variable's name, and then any attributes and constant keys, as in ``cfg.seeds["data"]``."""


class Tracer:
    def __init__(self) -> None:
        self.exported: dict[str, set[str]] = {}
        """The derived names of the modules so far, by the last part of each module's name."""
        self.attributes: set[str] = set()
        """The keywords and attributes to which they give a derived value, on whatever object."""

    def targets(self, module: str, package: str, source: bytes) -> set[Target]:
        if not any(word.encode() in source for word in _QUESTIONS.union(*self.exported.values())):
            return set()
        self.derived: set[str] = set()
        self.found: set[Target] = set()
        with warnings.catch_warnings(action="ignore"):  # The import has given them.
            tree = ast.parse(source)
        self.package = package
        self.aliases = {n.asname: n.name for n in ast.walk(tree) if isinstance(n, ast.alias)}
        for statement in tree.body:
            self._trace(statement)
        if self.derived:
            self._trace_attributes(tree)
            self.exported.setdefault(module.rpartition(".")[2], set()).update(self.derived)
        return self.found

    def _derived_in(self, module: str) -> set[str]:
        return self.exported.get(self.aliases.get(module, module).rpartition(".")[2], set())

    def _trace(self, statement: ast.stmt) -> None:
        match statement:
            case ast.ImportFrom(module, names):
                derived = self._derived_in(module or self.package)
                for each in names:
                    for name in derived if each.name == "*" else {each.name} & derived:
                        self._add((each.asname or name,))
            case ast.If(test=ast.Compare(left=ast.Name("__name__"), ops=[ast.Eq()])):
                pass
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._trace_function(statement, (statement.name,))
            case ast.ClassDef():
                self._trace_class(statement)
            case ast.Try():
                handling = [inner for handler in statement.handlers for inner in handler.body]
                for inner in statement.body + handling + statement.orelse + statement.finalbody:
                    self._trace(inner)
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                for target in list(self._within((name,), value)):
                    self._add(target)
            case _ if self._asks(statement):
                for target in _changed_by(statement):
                    self._add(target)

    def _within(self, target: Target, value: ast.expr | None) -> Iterator[Target]:
        """Narrow a target down to the keys of a dict that is written out."""
        if isinstance(value, ast.Dict) and all(isinstance(key, ast.Constant) for key in value.keys):
            for key, item in zip(value.keys, value.values, strict=True):
                yield from self._within((*target, vars(key)["value"]), item)
        elif value and self._asks(value):
            yield target

    def _trace_attributes(self, tree: ast.Module) -> None:
        for node in ast.walk(tree):
            match node:
                case ast.keyword(str(name), value) if self._asks(value):
                    self.attributes.add(name)
                case ast.Assign() | ast.AnnAssign() if self._asks(node):
                    self.attributes |= {str(target[-1]) for target in _changed_by(node)}

    def _trace_function(self, function: _Function, target: Target) -> None:
        if self._asks(function.args):
            self.found |= {(*target, "__defaults__"), (*target, "__kwdefaults__")}
        if any(map(self._asks, function.decorator_list)):
            self.found.add(target)
        if self._asks(function):
            if len(target) == 1 or function.name in _RUN_BY_A_CALL:
                self.derived.add(target[0])
            for node in ast.walk(function):
                for name in node.names if isinstance(node, ast.Global) else ():
                    self._add((name,))

    def _trace_class(self, definition: ast.ClassDef) -> None:
        for statement in definition.body:
            if isinstance(statement, _Function):
                self._trace_function(statement, (definition.name, statement.name))
            elif self._asks(statement):
                self.derived.add(definition.name)
                self.found |= {(definition.name, *target) for target in _changed_by(statement)}
                self.found.add((definition.name, "__init__"))  # A dataclass's has the defaults.

    def _add(self, target: Target) -> None:
        self.derived.add(target[0])
        self.found.add(target)

    def _asks(self, tree: ast.AST) -> bool:
        for node in ast.walk(tree):
            match node:
                case ast.Name(name, ast.Load()) if name in self.derived or name in _QUESTIONS:
                    return True
                case ast.Attribute(_, name) if name in _QUESTIONS:
                    return True
                case ast.Attribute(ast.Name(owner) | ast.Attribute(_, owner), name):
                    if name in self._derived_in(owner):
                        return True
                case ast.Constant(str(text)) if text.partition(":")[0] in _QUESTIONS:
                    return True
        return False


def _changed_by(statement: ast.stmt) -> Iterator[Target]:
    for node in ast.walk(statement):
        match node:
            case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
                yield (name,)
            case ast.alias(name, asname):
                yield (asname or name,)
            case ast.Expr(ast.Call(ast.Attribute(owner))):  # such as seeds.append(RANK)
                yield from filter(None, [_target(owner)])
            case ast.expr(ctx=ast.Store()):  # type: ignore[misc]
                yield from filter(None, [_target(node)])


def _target(node: ast.expr) -> Target:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, key) | ast.Subscript(owner, ast.Constant(key)):
            return (*start, key) if (start := _target(owner)) else ()
        case ast.Subscript(owner):
            return _target(owner)
    return ()
