"""List what modules hold, in a form that two processes can compare and change piece by piece.

Dicts, lists, and the reader's own classes, functions and plain objects are taken apart, so that a
setting inside one can change while the object, and a lock beside the setting, stay. Anything else
is compared whole, by a hash.
"""

import argparse
import contextlib
import enum
import hashlib
import io
import pickle
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from everyrank._launch.surroundings import process_wide

Address = tuple[Any, ...]
"""A module's name, and then the keys that lead from it to a value."""
OPAQUE = b""
"""The mark of whatever can't be pickled."""
ORDER = None
"""The key under which a dict's parts list its keys."""
SCALARS = (bool, int, float, str, type(None))

_MOST_PARTS, _DEEPEST = 256, 12
_HASHED_BY_IDENTITY = (torch.Tensor, torch.nn.Module)
# torch.compile leaves variables in the module of a function, and refuses to find them there.
_OF_THE_COMPILER = re.compile(r"__import_\w+|__\w+_\d+(_[\da-f_]{36})?|.*_\d{6,}_c\d+")
_OF_A_FUNCTION = ("__code__", "__defaults__", "__kwdefaults__", "__dict__")


class Alias(NamedTuple):
    """Stands for an object that can change, and was met first at another address."""

    first: Address


class Entry(NamedTuple):
    value: Any
    mark: object
    """Equal in two processes if the values are, leaving aside parts that have their own entry."""


class Outliner:
    def __init__(self, own: Collection[str]) -> None:
        """``own`` names the reader's modules."""
        self.own, self.shared = own, process_wide()
        self.seen: dict[int, Address] = {}

    def of_modules(self, names: Iterable[str], wanted: Collection[str]) -> dict[Address, Entry]:
        """Outline those that are wanted. The others only claim the objects that they share."""
        entries: dict[Address, Entry] = {}
        for name in names:
            found = list(self.walk((name,), sys.modules[name]))
            if name in wanted:
                entries |= self.marked(found)
        return entries

    def marked(self, found: Iterable[tuple[Address, Any, object]]) -> dict[Address, Entry]:
        return {at: Entry(value, shape or self._hash(value)) for at, value, shape in found}

    def walk(self, address: Address, value: Any) -> Iterator[tuple[Address, Any, object]]:
        """Yield each value before its parts, with its shape if it is taken apart."""
        if id(value) in self.seen:
            yield address, value, Alias(self.seen[id(value)])
            return
        shape = self._shape(address, value)
        yield address, value, shape
        is_mutable = type(value).__hash__ is None or issubclass(type(value), _HASHED_BY_IDENTITY)
        if (shape or is_mutable) and len(address) > 1:
            self.seen[id(value)] = address
        if shape:
            for key, part in parts(value).items():
                yield from self.walk((*address, key), part)

    def _shape(self, address: Address, value: Any) -> object:
        kind, home = type(value), address[0]
        if len(address) == 1:
            return "module"
        if id(value) in self.shared or len(address) > _DEEPEST:
            return None
        if kind is list and len(value) <= _MOST_PARTS:
            return None if all(type(item) in SCALARS for item in value) else ("list", len(value))
        if kind is dict and len(value) <= _MOST_PARTS:
            return "dict" if all(type(key) in (str, int) for key in value) else None
        if kind is FunctionType and value.__globals__.get("__name__") == home:
            return "function", value.__code__.co_qualname, value.__code__.co_freevars
        if issubclass(kind, type):
            is_own = value.__module__ == home and not issubclass(value, enum.Enum)
            return ("class", *map(_full_name, value.__mro__)) if is_own else None
        is_plain = kind.__module__ in self.own and _is_its_attributes(kind)
        if is_plain or kind in (SimpleNamespace, argparse.Namespace):
            return "object", _full_name(kind)
        return None

    def _hash(self, value: Any) -> bytes:
        digest = hashlib.sha1(usedforsecurity=False)
        try:
            _Hasher(SimpleNamespace(write=digest.update), self).dump(value)
        except Exception:
            return OPAQUE
        return digest.digest()


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _is_its_attributes(kind: Any) -> bool:
    special = ("__new__", "__getstate__", "__reduce__", "__reduce_ex__")
    inherits = all(getattr(kind, name) is getattr(object, name) for name in special)
    return inherits and bool(kind.__dictoffset__) and not getattr(kind, "__slots__", None)


class _Hasher(cloudpickle.Pickler):
    """What it writes is never loaded, so any built-in function will do as a constructor."""

    def __init__(self, file: Any, outliner: Outliner) -> None:
        super().__init__(file, protocol=5)
        self.own, self.shared = outliner.own, outliner.shared

    def reducer_override(self, obj: Any) -> Any:
        if (essence := self._essence(obj)) is None:
            return super().reducer_override(obj)
        return repr, (), essence  # As the state, it may refer back to the object.

    def _essence(self, obj: Any) -> Any:
        """Say what matters of an object whose pickle would differ between processes, or be vast."""
        kind = type(obj)
        if id(obj) in self.shared:
            return self.shared[id(obj)]
        if issubclass(kind, ModuleType):
            return object.__getattribute__(obj, "__dict__").get("__name__", "")
        if issubclass(kind, type) and obj.__module__ != "__main__":
            return _full_name(obj)
        if kind is CodeType:
            return obj.co_code, obj.co_consts, obj.co_names, obj.co_varnames
        if kind is FunctionType:
            if (home := obj.__globals__.get("__name__")) in self.own:
                return home, obj.__qualname__, parts(obj)
            if home != "__main__" and "__wrapped__" in vars(obj):  # by a library's decorator
                return obj.__code__.co_qualname, obj.__wrapped__
        if kind in (torch.Tensor, torch.nn.Parameter) and obj.layout == torch.strided:
            flat = obj.detach().cpu().resolve_conj().flatten().contiguous().view(torch.uint8)
            return kind, obj.dtype, obj.shape, obj.requires_grad, pickle.PickleBuffer(flat.numpy())
        if kind is np.memmap and obj.filename and obj.mode != "c":
            return obj.filename, obj.offset, obj.shape, obj.strides, obj.dtype
        if kind is io.TextIOWrapper:  # cloudpickle would read all of it.
            raise pickle.PicklingError
        return None


def parts(owner: Any) -> dict[Any, Any]:
    kind = type(owner)
    if kind is dict:
        return owner | {ORDER: tuple(owner)}
    if kind is list:
        return dict(enumerate(owner))
    if kind is FunctionType:
        found: dict[Any, Any] = {name: getattr(owner, name) for name in _OF_A_FUNCTION}
        for index, cell in enumerate(owner.__closure__ or ()):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                found[index] = cell.cell_contents
        return found
    if issubclass(kind, ModuleType | type):
        named = list(vars(owner).items())
        return {key: value for key, value in named if not _is_bookkeeping(owner, key, value)}
    return dict(vars(owner))


def _is_bookkeeping(owner: Any, key: str, value: Any) -> bool:
    """Whether nobody set it on purpose, as with the submodules that are imported so far."""
    if _OF_THE_COMPILER.fullmatch(key):
        return True
    if issubclass(type(value), ModuleType):
        return sys.modules.get(f"{owner.__name__}.{key}") is value
    is_method = type(value) in (FunctionType, classmethod, staticmethod)
    is_special = key.startswith("__") and key.endswith("__") and key != "__version__"
    return (is_special and not is_method) or key == "_abc_impl"


def fetch(address: Address) -> Any:
    value: Any = sys.modules[address[0]]
    for key in address[1:]:
        value = parts(value)[key]
    return value


def put(owner: Any, key: Any, value: Any) -> None:
    kind = type(owner)
    if kind is dict and key is ORDER:
        owner.update({each: owner.pop(each) for each in value if each in owner})
    elif kind in (dict, list):
        owner[key] = value
    elif kind is FunctionType and isinstance(key, int):
        owner.__closure__[key].cell_contents = value
    elif issubclass(kind, FunctionType | type):
        setattr(owner, key, value)
    else:
        vars(owner)[key] = value  # A frozen dataclass would refuse setattr.


def remove(owner: Any, key: Any) -> None:
    if isinstance(owner, type):
        delattr(owner, key)
    elif isinstance(owner, FunctionType):
        del (owner.__closure__ or ())[key].cell_contents
    else:
        (owner if type(owner) is dict else vars(owner)).pop(key, None)


def name_of(address: Address) -> str:
    """Spell an address in this process as the reader would."""
    name = address[0]
    for depth, key in enumerate(address[1:], 1):
        is_item = type(fetch(address[:depth])) in (dict, list)
        name += f"[{key!r}]" if is_item else f".{key}"
    return str(name)
