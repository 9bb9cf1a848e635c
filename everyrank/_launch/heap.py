"""Put Python's objects back as they were, where there is no fork to start from a clean copy.

That is every dict, list, set, deque and closure cell that a root leads to, and with the dicts,
the attributes of modules, classes and instances. It leaves out slots, and the memory of arrays.
"""

import contextlib
import functools
import gc
import operator
import types
from collections import OrderedDict, deque
from collections.abc import Collection, Iterator
from typing import Any

_MUTABLE = (dict, list, set, deque, types.CellType)
_DEAD_ENDS = {str, int, float, bool, bytes, types.NoneType, types.CodeType, types.FrameType}
_CACHE = type(functools.cache(print))
# One call lists the contents of this many objects. Only a batch that differs is looked into.
_BATCH = 64
_MISSING = object()


class Heap:
    def __init__(self, root: object, spared: tuple[type, ...] = ()) -> None:
        """Instances of ``spared`` will keep the attributes that they gain."""
        mutable, skipped = [], set()
        self.classes: dict[int, type] = {}
        self.caches: list[tuple[Any, int]] = []
        for each in _reachable(root):
            if issubclass(kind := type(each), _MUTABLE):
                mutable.append(each)
            elif issubclass(kind, type):
                self.classes[id(gc.get_referents(vars(each))[0])] = each
            elif kind is _CACHE and each.cache_info().maxsize:
                # Its table must agree with a list that C keeps, so it can only be emptied.
                self.caches.append((each, each.cache_info().misses))
                skipped |= {id(part) for part in gc.get_referents(each) if _is_cache_table(part)}
            elif issubclass(kind, spared):
                skipped.add(id(vars(each)))
        mutable = [each for each in mutable if id(each) not in skipped]
        batches = (mutable[at : at + _BATCH] for at in range(0, len(mutable), _BATCH))
        self.batches = [(b, gc.get_referents(*b), list(map(_contents, b))) for b in batches]

    def restore(self) -> None:
        dropped = []  # No finalizer may run on a heap that is half restored.
        for batch, referents, contents in self.batches:
            if not _same(now := gc.get_referents(*batch), referents):
                dropped.append(now)
                for each, before in zip(batch, contents, strict=True):
                    self._refill(each, before)
        for number, (cache, misses) in enumerate(self.caches):
            if cache.cache_info().misses != misses:
                cache.cache_clear()
                self.caches[number] = cache, 0

    def _refill(self, each: Any, before: Any) -> None:
        if isinstance(each, dict):
            # A class has to hear of a change. A subclass of dict may refuse one.
            owner: Any = self.classes.get(id(each))
            base: Any = OrderedDict if isinstance(each, OrderedDict) else dict
            put, remove = (setattr, delattr) if owner else (base.__setitem__, base.__delitem__)
            if _same(now := _contents(each), before) and _same(now.values(), before.values()):
                return
            for key in now.keys() - before.keys():
                remove(owner or each, key)
            for key, value in before.items():
                if now.get(key, _MISSING) is not value:
                    put(owner or each, key, value)
        elif _same(_contents(each), before):
            return
        elif not isinstance(each, types.CellType):
            base = next(kind for kind in _MUTABLE if isinstance(each, kind))
            base.clear(each)
            (base.update if base is set else base.extend)(each, before)
        elif before:
            each.cell_contents = before[0]
        else:
            del each.cell_contents


def _reachable(root: object) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    found: list[Any] = [root]
    while new := {id(o): o for o in found if type(o) not in _DEAD_ENDS and id(o) not in seen}:
        seen |= new
        for each in new.values():
            if type(each).__dictoffset__:  # Python makes an instance's dict only when asked for it.
                with contextlib.suppress(AttributeError):
                    object.__getattribute__(each, "__dict__")
        yield from new.values()
        found = gc.get_referents(*new.values())


def _is_cache_table(each: object) -> bool:
    return type(each) is dict and all(type(v).__name__ == "_lru_list_elem" for v in each.values())


def _contents(each: Any) -> Any:
    if isinstance(each, dict):
        return dict(dict.items(each))
    return gc.get_referents(each) if isinstance(each, types.CellType) else list(each)


def _same(one: Collection[Any], other: Collection[Any]) -> bool:
    return len(one) == len(other) and all(map(operator.is_, one, other))
