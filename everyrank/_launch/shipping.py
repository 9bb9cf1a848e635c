"""Carry a function and its arguments to the ranks, and their results back.

``torch.save`` does the tensors: it keeps views shared and lets the reader load them onto the CPU.
cloudpickle does what a rank can't import, such as anything defined in a notebook cell.
"""

import contextlib
import contextvars
import dis
import functools
import importlib
import inspect
import io
import itertools
import linecache
import marshal
import operator
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import cloudpickle
import torch
from torch.nn.parallel import DistributedDataParallel

from everyrank._launch.cells import RankShell, cell_name, shell
from everyrank._launch.shards import ShardError, reduce_distributed
from everyrank._launch.surroundings import process_wide
from everyrank._trace.sites import file_names

Reducer = Callable[[cloudpickle.Pickler, Any], Any]
"""Gives what ``__reduce__`` would for an object, or None to leave it to cloudpickle."""

_shared: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("shared")
received: dict[type, tuple[int, int]] | None = None
"""In a session's rank: the classes that came with a call, and their keys in ``sent``."""
sent: dict[tuple[int, int], type] = {}
"""In a session's caller."""
_numbers = itertools.count()


@dataclass
class Call:
    fn: Callable[..., Any]
    args: tuple[Any, ...]
    parts: dict[str, Any] | None = None
    """The reader's names for what is inside those two, should something fail to be sent."""
    number: int = field(default_factory=_numbers.__next__)
    # Pickling the fields above fills in these four, which are pickled after them.
    definitions: list[Any] = field(default_factory=list)
    """The classes and functions that travel by value."""
    sources: dict[str, list[str]] = field(default_factory=dict)
    """The text of notebook cells, for tracebacks and ``inspect``."""
    names: dict[str, str | None] = field(default_factory=dict)
    """What the reader calls those cells."""
    made_up: set[str] = field(default_factory=set)
    """The modules that those definitions claim to be from, and that nobody has imported."""


def save_call(
    call: Call, file: Path | IO[bytes], to_peers: bool = False, first: Reducer | None = None
) -> None:
    """Write a call. Peers have run the same file as this process, and have its classes."""
    ranks_own, notebook = process_wide(), shell()

    def reduce(pickler: cloudpickle.Pickler, obj: Any) -> Any:
        if id(obj) in ranks_own:
            return _attribute, ranks_own[id(obj)]
        if obj is not None and obj is notebook:
            return RankShell, ()
        if isinstance(obj, type | types.FunctionType) and obj.__module__ not in sys.modules:
            call.made_up.add(obj.__module__)
        if first and (reduced := first(pickler, obj)):
            return reduced
        if isinstance(obj, types.CodeType):
            name = obj.co_filename
            if name not in call.names:
                call.names[name] = cell_name(name)
                if not os.path.exists(name):
                    call.sources[name] = linecache.getlines(name)
            # cloudpickle would erase the file name, and tracebacks would lose the reader's lines.
            return marshal.loads, (marshal.dumps(obj),)
        return _by_name(obj) if to_peers else None

    parts = {"the function": call.fn} | {f"argument {i + 1}": a for i, a in enumerate(call.args)}
    advice = "Create it inside the function instead."
    _save(call, file, reduce, call.definitions, call.parts or parts, advice)


def classes_of(call: Call) -> dict[tuple[int, int], type]:
    numbered = enumerate(call.definitions)
    return {(call.number, index): item for index, item in numbered if isinstance(item, type)}


def load_peers_call(file: IO[bytes]) -> Call:
    call: Call = _load(file)
    return call


def load_call(path: Path, what: str = "the function and its arguments") -> Call:
    try:
        call: Call = _load(path)
    except Exception as error:
        raise pickle.UnpicklingError(
            f"Can't rebuild {what} in a rank ({error!r}). Create the "
            "object at fault inside the function instead."
        ) from error
    for name, lines in call.sources.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    file_names.update({file: name for file, name in call.names.items() if name})
    if received is not None:
        received.update({item: key for key, item in classes_of(call).items()})
    # Object collectives use the standard pickler, which looks a cell's class up in __main__.
    for item in call.definitions:
        if item.__module__ and item.__module__ in call.made_up:
            sys.modules.setdefault(item.__module__, types.ModuleType(item.__module__))
        module, name = sys.modules.get(item.__module__), item.__qualname__
        # A decorator's wrapper bears the name of a library's function, but mustn't replace it.
        is_free = item.__module__ == "__main__" or not hasattr(module, name)
        if module and name.isidentifier() and is_free:
            setattr(module, name, item)
    return call


def save_result(value: Any, file: Path | IO[bytes], definitions: Sequence[Any]) -> None:
    # The caller's own classes go back as references. Sent by value, they would overwrite the
    # originals' methods with copies that no longer see the notebook's variables.
    index = {id(item): i for i, item in enumerate(definitions)}

    def reduce(_: cloudpickle.Pickler, obj: Any) -> Any:
        if isinstance(obj, DistributedDataParallel):
            raise TypeError("a DDP wrapper needs its process group: return its .module")
        if id(obj) in index:
            return _definition, (index[id(obj)],)
        if received is None:
            return _by_name(obj)
        return (
            (_sent_class, (received[obj],)) if isinstance(obj, type) and obj in received else None
        )

    advice = "Return plain data, such as tensors, numbers or a state_dict."
    _save(value, file, reduce, [], {"the result": value}, advice)


def load_result(file: Path | IO[bytes], definitions: Sequence[Any]) -> Any:
    token = _shared.set(definitions)
    try:
        return _load(file)
    finally:
        _shared.reset(token)


def _definition(index: int) -> Any:
    return _shared.get()[index]


def _attribute(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _sent_class(key: tuple[int, int]) -> type:
    return sent[key]


def _by_name(obj: Any) -> Any:
    """Reduce a script's class to its name: under torchrun, every process has defined it."""
    if isinstance(obj, type) and obj.__module__ == "__main__":
        with contextlib.suppress(AttributeError):
            if _from_main(obj.__qualname__) is obj:
                return _from_main, (obj.__qualname__,)
    return None


def _from_main(name: str) -> Any:
    return operator.attrgetter(name)(sys.modules["__main__"])


def _load(file: Path | IO[bytes]) -> Any:
    # Only this job's own processes write these files, so their pickles are trusted.
    return torch.load(file, map_location="cpu", weights_only=False)


def _save(
    value: Any,
    file: Path | IO[bytes],
    reduce: Reducer,
    by_value: list[Any],
    parts: dict[str, Any],
    advice: str,
) -> None:
    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            # cloudpickle knows plain modules only, and torch.backends.cudnn is a subclass.
            is_subclass = types.ModuleType in type(obj).__mro__[1:]
            if is_subclass and id(sys.modules.get(obj.__name__)) == id(obj):
                return importlib.import_module, (obj.__name__,)
            reduced = reduce(self, obj) or reduce_distributed(obj) or super().reducer_override(obj)
            if reduced is not NotImplemented and isinstance(obj, type | types.FunctionType):
                by_value.append(obj)
                is_copy = len(reduced) > 2 and type(reduced[1][1]) is dict  # of its globals
                if isinstance(obj, types.FunctionType) and is_copy:
                    # cloudpickle overlooks the globals that the body of a nested class uses.
                    used = _class_body_names(obj.__code__) & obj.__globals__.keys()
                    reduced[2][1]["__globals__"] |= {name: obj.__globals__[name] for name in used}
            return reduced

    module: Any = types.SimpleNamespace(__name__="cloudpickle", Pickler=Pickler)

    def fails(part: Any) -> bool:
        try:
            torch.save(part, io.BytesIO(), pickle_module=module, pickle_protocol=5)
        except Exception:
            return True
        return False

    try:
        torch.save(value, file, pickle_module=module, pickle_protocol=5)
    except Exception as error:
        for name, part in parts.items():
            if fails(part):
                if isinstance(error, ShardError):
                    advice = error.advice
                raise pickle.PicklingError(
                    f"Can't send {_culprit(name, part, fails, {id(part)})} to another process "
                    f"({error}). {advice}"
                ) from error
        raise OSError(
            f"Can't write {file}: {error}. If that disk is full, point TMPDIR at another."
        ) from error


def _class_body_names(code: types.CodeType) -> set[str]:
    names: set[str] = set()
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            names |= _class_body_names(inner)
            if not inner.co_flags & inspect.CO_OPTIMIZED:  # which every function is
                names |= {i.argval for i in dis.get_instructions(inner) if i.opname == "LOAD_NAME"}
    return names


def _culprit(name: str, value: Any, fails: Callable[[Any], bool], seen: set[int]) -> str:
    """Follow a pickling failure down to the innermost value that the reader can name."""
    for inner_name, inner in _contents(name, value):
        if id(inner) not in seen and len(seen) < 20 and fails(inner):
            return _culprit(inner_name, inner, fails, seen | {id(inner)})
    return f"{name}, a {type(value).__name__},"


def _contents(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, types.FunctionType):
        code = value.__code__
        used = {key: value.__globals__[key] for key in _names(code) if key in value.__globals__}
        for key, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                used[key] = cell.cell_contents
        parameters = reversed(code.co_varnames[: code.co_argcount])
        used |= zip(parameters, reversed(value.__defaults__ or ()), strict=False)
        used |= value.__kwdefaults__ or {}
        yield from ((f"{value.__name__}()'s variable {key}", item) for key, item in used.items())
    elif isinstance(value, types.MethodType):
        yield from ((name, value.__func__), (f"{name}'s self", value.__self__))
    elif isinstance(value, functools.partial):
        yield from ((f"{name}.{key}", getattr(value, key)) for key in ("func", "args", "keywords"))
    elif isinstance(value, dict):
        yield from ((f"{name}[{key!r}]", item) for key, item in value.items())
    elif isinstance(value, list | tuple):
        yield from ((f"{name}[{i}]", item) for i, item in enumerate(value))
    elif not isinstance(value, DistributedDataParallel | torch.Tensor):
        yield from ((f"{name}.{k}", item) for k, item in getattr(value, "__dict__", {}).items())


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
