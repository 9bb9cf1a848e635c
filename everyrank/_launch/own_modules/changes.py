"""Work out, in the caller, what must change in a rank's modules, and apply that in the rank."""

import contextlib
import functools
import importlib
import io
import pickle
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple, NoReturn

import cloudpickle

from everyrank._base.channel import wait_until
from everyrank._launch import shipping
from everyrank._launch.own_modules import imported, outline
from everyrank._launch.own_modules.outline import OPAQUE, SCALARS, Address, Alias, Entry
from everyrank._launch.shipping import Call, save_call

Marks = dict[Address, object]
_CACHE = type(functools.cache(print))


class Question(NamedTuple):
    loaded: tuple[str, ...]
    """The reader's modules in the rank, in the order of their import."""
    wanted: frozenset[str]
    marks: Marks
    earlier: Marks
    """The caller's marks when a session's rank last asked. Only later changes are wanted then."""
    scalars_only: bool
    """The rank is in the midst of an import, where other values might close a circle."""


class Answerer:
    """The caller's side of one call."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.texts = folder, imported.texts()
        self.outlines: dict[object, dict[Address, Entry]] = {}

    def serve(self) -> None:
        while asked := self._asked():
            for file in asked:
                question = pickle.loads(file.read_bytes())
                file.unlink()
                self._answer(question, file.with_suffix(".partial"))
                file.with_suffix(".partial").replace(file.with_suffix(".told"))
            wait_until(self._asked, 0.005)  # One import often follows another.

    def _asked(self) -> list[Path]:
        return list(self.folder.glob("*.asked")) if self.texts else []

    def _answer(self, question: Question, file: Path) -> None:
        if (key := (question.loaded, question.wanted)) not in self.outlines:
            self.outlines[key] = outline.Outliner(self.texts).of_modules(*key)
        mine = self.outlines[key]
        changes, gone, kept = _compare(mine, question)
        reduce = functools.partial(_reduce, question.loaded, set(changes), kept)
        marks = {address: entry.mark for address, entry in mine.items()}
        try:
            save_call(call := Call(apply, (changes, gone, marks)), file, first=reduce)
        except pickle.PicklingError:
            changes = {at: _or_stand_in(at, value, reduce) for at, value in changes.items()}
            save_call(call := Call(apply, (changes, gone, marks)), file, first=reduce)
        shipping.sent.update(shipping.classes_of(call))


def _compare(
    mine: dict[Address, Entry], question: Question
) -> tuple[dict[Address, Any], list[Address], dict[int, Address]]:
    """Return the values to put, the addresses to remove, and by id the objects that agree."""
    theirs, (guarded, touched, unsure) = question.marks, _ranks_own(mine, question.earlier)
    changes: dict[Address, Any] = {}
    kept: dict[int, Address] = {}
    alike: set[Address] = {()}

    def is_due(address: Address) -> bool:
        return address in touched or not _is_under(address, guarded)

    for address, (value, mark) in mine.items():
        if address[:-1] not in alike:
            continue
        if isinstance(mark, Alias) and _is_under(mark.first, changes):
            changes[address] = mark
        elif mark == theirs.get(address) and (mark != OPAQUE or _is_original(value)):
            alike.add(address)
            kept.setdefault(id(value), address)
        elif is_due(address):
            changes[address] = mark if isinstance(mark, Alias) else value
        elif _is_under(address[:-1], unsure) and _may_be_a_setting(address[-1]):
            raise RuntimeError(
                f"{outline.name_of(address)} differs between the caller and a rank, and launch "
                "can't tell whether you have set it or it depends on the rank. Write `from "
                f"everyrank import launch` before {address[0]} is imported."
            )
    if question.scalars_only:
        return {a: v for a, v in changes.items() if a in theirs and type(v) in SCALARS}, [], {}
    gone = [at for at in theirs if at not in mine and at[:-1] in alike and is_due(at)]
    return changes, gone, kept


def _may_be_a_setting(key: Any) -> bool:
    return isinstance(key, str) and not (key.startswith("__") or key in imported.tracer.attributes)


def _ranks_own(mine: dict[Address, Entry], earlier: Marks) -> tuple[set[Address], ...]:
    """Return where a rank keeps its values, what the caller has changed, and what it may have."""
    unsure = set()
    guarded = {address for address in earlier if len(address) == 1}
    now = {at: entry.mark for at, entry in mine.items() if at[:1] in guarded}
    touched = set(_differences(earlier, now))
    owners = {id(e.value): at for at, e in reversed(mine.items()) if not isinstance(e.mark, bytes)}
    for record in list(imported.records.values()):
        for slot, before in record.slots:
            if (owner := owners.get(id(slot.owner))) and owner[:1] not in guarded:
                guarded.add((*owner, slot.key))
                if record.is_late:
                    unsure.add((*owner, slot.key))
                touched |= {owner + address for address in _differences(before, slot.marks())}
    return guarded, touched, unsure


def _differences(one: Mapping[Address, object], other: Mapping[Address, object]) -> set[Address]:
    differing = [at for at in one.keys() | other.keys() if one.get(at) != other.get(at)]
    return {start for address in differing for start in _starts(address)}


def _starts(address: Address) -> Iterator[Address]:
    return (address[:end] for end in range(1, len(address) + 1))


def _is_under(address: Address, places: Collection[Address]) -> bool:
    return any(start in places for start in _starts(address))


def _is_original(value: Any) -> bool:
    """Whether an import made this object, so that the rank's own import made one like it."""
    return any(id(value) in record.objects for record in list(imported.records.values()))


def _reduce(
    loaded: Collection[str],
    replaced: set[Address],
    kept: dict[int, Address],
    pickler: cloudpickle.Pickler,
    obj: Any,
) -> Any:
    kind = type(obj)
    if not issubclass(kind, (FunctionType, type, _CACHE)):
        return (outline.fetch, (kept[id(obj)],)) if id(obj) in kept else None
    # Pickle would name such an object, and in the rank that name still means what it replaces.
    takes_a_name = _is_under((obj.__module__, *obj.__qualname__.split(".")), replaced)
    reduced = cloudpickle.Pickler.reducer_override(pickler, obj)
    if kind is not FunctionType:
        if takes_a_name and reduced is NotImplemented:
            raise TypeError("importing its module doesn't define it so")
        return None
    if reduced is NotImplemented and not takes_a_name:
        return None
    make, (code, variables, *rest), (attributes, slots), *setter = pickler._dynamic_function_reduce(
        obj
    )
    if (home := obj.__globals__.get("__name__")) in loaded:  # It must see the module, not a copy.
        variables, slots["__globals__"] = _Variables(home), {}
    return make, (code, variables, *rest), (attributes, slots), *setter


class _Variables(str):
    def __reduce__(self) -> tuple[Any, ...]:
        return _variables_of, (str(self),)


def _variables_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _or_stand_in(address: Address, value: Any, reduce: Any) -> Any:
    try:
        save_call(Call(id, (value,), {outline.name_of(address): value}), io.BytesIO(), first=reduce)
    except pickle.PicklingError as error:
        if address[-1] == "__defaults__" and type(value) is tuple:  # A function takes nothing else.
            return tuple(_or_stand_in(address[:-1], item, reduce) for item in value)
        return NotCarried(str(error))
    return value


class NotCarried:
    """Stands in for a value that couldn't be sent. A rank that has no use for it is unharmed."""

    def __init__(self, why: str) -> None:
        self._why = why

    def __repr__(self) -> str:
        return f"<{self._why}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return NotCarried, (self._why,)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise pickle.PicklingError(self._why)

    __getattr__ = __call__ = __bool__ = __len__ = __iter__ = __next__ = __contains__ = _refuse
    __getitem__ = __setitem__ = __enter__ = __exit__ = __str__ = __fspath__ = _refuse


def apply(changes: dict[Address, Any], gone: list[Address], marks: Marks) -> Marks:
    for *owner, key in gone:
        outline.remove(outline.fetch(tuple(owner)), key)
    for (*owner, key), value in changes.items():
        if type(value) is not Alias:
            outline.put(outline.fetch(tuple(owner)), key, value)
            continue
        with contextlib.suppress(KeyError):  # The rank has removed the object since it came.
            outline.put(outline.fetch(tuple(owner)), key, outline.fetch(value.first))
    return marks
