"""Whether ranks hold the same value, and where they don't, without moving it between them.

Equal texts prove nothing: a tensor's is rounded and shortened, and a model's has no weights in it.
So each rank takes its value apart, and the caller compares the parts' digests. Taking a value apart
starts no collective, so a sharded tensor stands for this rank's shard.
"""

import hashlib
import itertools
import reprlib
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

_PLAIN = (type(None), int, float, complex, str, bytes, np.generic, type, ModuleType)
_ELEMENTS_IN_A_PART = 1 << 18
_MOST_OBJECTS = 200_000


class Part(NamedTuple):
    path: str
    """The way to it from the whole value, such as ``['model'].weight``."""
    content: Any
    """A text, or some elements of a flattened array."""
    shape: tuple[int, ...] = ()
    start: int = 0


def digests(value: Any) -> list[bytes] | None:
    """Return a digest for each part, or None if something in the value can't be looked into."""
    try:
        return [_digest(part) for part in _Walk().parts(value)]
    except Exception:  # Such as a lock or a process group, which have no state to give.
        return None


def part(value: Any, index: int) -> Part:
    found = next(itertools.islice(_Walk().parts(value), index, None))
    if isinstance(found.content, str):
        return found
    return found._replace(content=found.content.tolist())


def first_difference(one: list[bytes], other: list[bytes]) -> int:
    """A container's first part holds its length, so neither list is just the other's beginning."""
    return next(index for index, pair in enumerate(zip(one, other, strict=False)) if _differ(*pair))


def describe(one: Part, other: Part) -> str:
    """Complete the words "They first differ"."""
    if one.path != other.path:
        return f"in what they hold: {one.path} and {other.path}"
    path, texts = one.path, [one.content, other.content]
    if isinstance(one.content, list):
        pairs = enumerate(zip(one.content, other.content, strict=True))
        offset = next((index for index, pair in pairs if _differ(*pair)), None)
        if offset is None:
            return f"in the bits of a NaN{path and ' in '}{path}"
        if one.shape:
            path += str([int(each) for each in np.unravel_index(one.start + offset, one.shape)])
        texts = [repr(each.content[offset]) for each in (one, other)]
    shortened = (text if len(text) <= 60 else f"{text[:60]}..." for text in texts)
    return f"{f'at {path}' if path else 'as a whole'}: {' and '.join(shortened)}"


def _differ(one: Any, other: Any) -> bool:
    return repr(one) != repr(other)  # Unlike !=, this finds a NaN equal to itself.


def _digest(part: Part) -> bytes:
    data = part.content
    if isinstance(data, torch.Tensor):
        data = data.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    data = data.encode() if isinstance(data, str) else data.tobytes()
    return hashlib.sha256(part.path.encode() + data).digest()


class _Walk:
    def __init__(self) -> None:
        self.visited = 0
        self.ancestors: list[int] = []

    def parts(self, value: Any, path: str = "") -> Iterator[Part]:
        self.visited += 1
        if self.visited > _MOST_OBJECTS:
            raise OverflowError("too many objects to compare")
        if id(value) in self.ancestors:
            yield Part(path, f"the object at depth {self.ancestors.index(id(value))}")
        elif isinstance(value, _PLAIN):
            yield Part(path, repr(value))
        elif isinstance(value, torch.Tensor):
            yield from _tensor_parts(value, path)
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            yield from _array_parts(value, path)
        else:
            inside = list(_inside(value))
            yield Part(path, f"{type(value).__name__} of {len(inside)}")
            self.ancestors.append(id(value))
            for step, item in inside:
                yield from self.parts(item, path + step)
            self.ancestors.pop()


def _tensor_parts(tensor: Any, path: str) -> Iterator[Part]:
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        yield Part(f"{path}.placements", repr(tensor.placements))
        yield from _tensor_parts(tensor.to_local(), f"{path}.to_local()")
    elif tensor.is_meta:
        yield Part(path, f"{tensor.dtype} of shape {tuple(tensor.shape)}, with no data")
    elif tensor.layout != torch.strided:
        tensor = tensor.to_sparse().coalesce()
        yield Part(f"{path}.shape", repr(tuple(tensor.shape)))
        yield from _array_parts(tensor.indices(), f"{path}.indices()")
        yield from _array_parts(tensor.values(), f"{path}.values()")
    else:
        yield from _array_parts(tensor, path)


def _array_parts(array: Any, path: str) -> Iterator[Part]:
    shape, flat = tuple(array.shape), array.reshape(-1)
    yield Part(path, f"{array.dtype} of shape {shape}")
    for start in range(0, len(flat), _ELEMENTS_IN_A_PART):
        yield Part(path, flat[start : start + _ELEMENTS_IN_A_PART], shape, start)


def _inside(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what a value holds, each with the step that leads to it."""
    if isinstance(value, Mapping):
        for index, (key, item) in enumerate(value.items()):
            name = reprlib.repr(key) if isinstance(key, _PLAIN) else f"<key {index}>"
            yield from ((".keys()", key), (f"[{name}]", item))
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, set | frozenset):
        yield from (("", item) for item in sorted(value, key=repr))
    elif isinstance(value, torch.nn.Module):
        yield from ((f".{name}", item) for name, item in _of_a_model(value))
    elif isinstance(value, FunctionType):
        variables = [cell.cell_contents for cell in value.__closure__ or ()]
        yield from (("", value.__qualname__), (".__closure__", variables))
    elif isinstance(value, BuiltinFunctionType):
        yield from (("", value.__qualname__), (".__self__", value.__self__))
    else:
        yield from _as_pickled(value)


def _of_a_model(model: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Its hooks, and a wrapper's process group, are no part of its value."""
    yield from model.named_parameters(recurse=False)
    yield from model.named_buffers(recurse=False)
    yield from model.named_children()
    data = (*_PLAIN, torch.Tensor, np.ndarray, list, tuple, dict)
    for name, item in vars(model).items():
        if not name.startswith("_") and isinstance(item, data):
            yield name, item


def _as_pickled(value: Any) -> Iterator[tuple[str, Any]]:
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):  # The name of a constant, such as torch.float32.
        yield "", reduced
        return
    padded: list[Any] = [*reduced, None, None, None]
    _, arguments, state, items, pairs = padded[:5]
    yield from (("", each) for each in (*arguments, *(items or ()), *(pairs or ())))
    if isinstance(state, dict):
        yield from ((f".{name}", item) for name, item in state.items())
    else:
        yield "", state
