"""Putting a process's Python objects back, tried on a made-up set of modules."""

import collections
import functools
import types

from everyrank._launch.heap import Heap

SOURCE = """
class Frozen(dict):
    __setitem__ = __delitem__ = None

class Kept:
    pass

class Thing:
    value = 1

def counter(count=0):
    def bump():
        nonlocal count
        return (count := count + 1)
    return bump

def same(value):
    return value
"""


def test_every_kind_of_container_goes_back():
    module = types.ModuleType("made_up")
    # With no built-ins, it leads to nothing of pytest's.
    needed = {"dict": dict, "__build_class__": __build_class__, "__name__": "made_up"}
    exec(SOURCE, names := {"__builtins__": needed})
    Frozen, Kept, Thing, counter = map(names.get, ["Frozen", "Kept", "Thing", "counter"])
    module.held = [{"a": [1]}, {1}, collections.deque([1]), collections.OrderedDict(a=1), Frozen()]
    module.thing, module.kept, module.bump = Thing(), Kept(), counter()
    module.cached = functools.cache(names["same"])
    text, start = repr(module.held), Heap(module, spared=(Kept,))
    for _ in range(2):
        assert module.bump() == 1
        module.held[0]["a"].append(2)
        module.held[1].add(2)
        module.held[2].popleft()
        module.held[3]["b"] = module.held[3].pop("a")
        dict.update(module.held[4], a=1)
        module.new = module.thing.new = module.kept.new = Thing.value = module.cached("2")
        assert Thing().value == "2"
        del module.held
        start.restore()
        assert repr(module.held) == text and Thing().value == 1
        assert [hasattr(each, "new") for each in (module, module.thing)] == [False, False]
        assert module.kept.new == "2" and module.cached.cache_info().currsize == 0


def test_a_bounded_cache_is_emptied_and_an_unbounded_one_keeps_what_it_had():
    same = eval("lambda n: n", {"__builtins__": {}})
    bounded, unbounded = functools.lru_cache(2)(same), functools.cache(same)
    bounded(0), unbounded(0)
    start = Heap([bounded, unbounded])
    for _ in range(3):
        assert [cache(n) for cache in (bounded, unbounded) for n in (1, 2, 3)] == [1, 2, 3] * 2
        start.restore()
        start.restore()  # Entries that came back without their list would crash Python.
        assert [cache.cache_info().currsize for cache in (bounded, unbounded)] == [0, 1]
