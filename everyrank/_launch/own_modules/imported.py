"""The caller's record of the reader's own modules, as each was when it was imported.

One that was imported before ``launch`` is recorded as it is when first seen.
"""

import contextlib
import functools
import itertools
import os
import sys
import sysconfig
from collections.abc import Sequence
from importlib import metadata
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from everyrank._base.imports import find_with_later
from everyrank._launch.own_modules.outline import ORDER, Address, Outliner, parts
from everyrank._launch.own_modules.per_rank import Target, Tracer

# A clone of one of these is still no module of the reader's.
_NEVER = ("__main__", "__mp_main__", "everyrank", "torch")


class Text(NamedTuple):
    """What a rank needs in order to import a module."""

    file: str
    source: bytes
    version: int
    depends_on_rank: bool


class Slot(NamedTuple):
    """A place whose value is derived from the rank."""

    owner: Any
    key: Any
    home: str

    def marks(self) -> dict[Address, object]:
        """Outline what it holds now, by addresses that start at its key."""
        if self.key not in (held := parts(self.owner)):
            return {}
        outliner = Outliner(records)
        entries = outliner.marked(outliner.walk((self.home, self.key), held[self.key]))
        return {address[1:]: entry.mark for address, entry in entries.items()}


class Record(NamedTuple):
    module: ModuleType
    text: Text
    objects: set[int]
    """The ids of what the module held. References would keep a replaced file open."""
    slots: list[tuple[Slot, dict[Address, object]]]
    is_late: bool
    """It was made some time after the import, and may include what the caller had set by then."""


records: dict[str, Record] = {}
_libraries: dict[str, int] = {}
_versions = itertools.count()
tracer = Tracer()


def watch_imports() -> None:
    if "RANK" not in os.environ:  # In a job, each process keeps its own modules.
        sys.meta_path.insert(0, _Finder())
        texts()


def texts() -> dict[str, Text]:
    """Return the reader's modules that this process has finished importing."""
    found = {}
    for name, module in list(sys.modules.items()):
        if _libraries.get(name) == id(module):
            continue
        if type(module).__getattribute__ is not ModuleType.__getattribute__:
            continue  # Looking at a lazy module would load it.
        spec = vars(module).get("__spec__")
        if not (spec and spec.name == name and _is_own(spec)):
            _libraries[name] = id(module)
        elif not getattr(spec, "_initializing", False):
            with contextlib.suppress(OSError, SyntaxError):  # The rank's import will say so.
                if name not in records or records[name].module is not module:
                    source = Path(spec.origin).read_bytes()
                    _record(name, module, spec.origin, source, is_late=True)
                found[name] = records[name].text
    return found


def _is_own(spec: ModuleSpec) -> bool:
    file = spec.origin or ""
    if not file.endswith(".py") or spec.name.partition(".")[0] in _NEVER:
        return False
    if "site-packages" in file or "dist-packages" in file or file.startswith(_python()):
        return False
    depth = spec.name.count(".") + (spec.submodule_search_locations is not None)
    return not any(file in _installed_in(root) for root in Path(file).parents[depth : depth + 1])


@functools.cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The files that an installer has put there, as ``pip install --target`` does."""
    # An editable project's egg-info lists its sources too, but has no RECORD.
    found = (
        each for each in metadata.distributions(path=[str(folder)]) if each.read_text("RECORD")
    )
    return frozenset(str(file.locate()) for each in found for file in each.files or ())


@functools.cache
def _python() -> str:
    return sysconfig.get_path("stdlib") + os.sep


def _record(name: str, module: ModuleType, file: str, source: bytes, is_late: bool) -> None:
    targets = tracer.targets(name, module.__package__ or "", source)
    text = Text(file, source, next(_versions), bool(targets))
    record = records[name] = Record(module, text, set(), [], is_late)
    held = Outliner(records).walk((name,), module)
    record.objects.update(id(value) for address, value, _ in held if address[-1] is not ORDER)
    slots = (_slot(name, module, target) for target in targets)
    record.slots.extend((slot, slot.marks()) for slot in slots)


def _slot(home: str, owner: Any, target: Target) -> Slot:
    """Follow the target for as long as its way leads through objects that are taken apart."""
    key, *rest = target
    value: Any = parts(owner).get(key)
    if rest and issubclass(type(value), ModuleType) and value.__name__ in records:
        return _slot(value.__name__, value, tuple(rest))
    if rest and next(Outliner(records).walk((home, key), value))[2]:
        return _slot(home, value, tuple(rest))
    return Slot(owner, key, home)


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = find_with_later(self, name, path, target)
        if spec and type(spec.loader) is SourceFileLoader and _is_own(spec):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        source = self.get_data(self.path)
        super().exec_module(module)
        _record(self.name, module, self.path, source, is_late=False)
