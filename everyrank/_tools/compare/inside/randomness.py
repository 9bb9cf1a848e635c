"""Take out of a run the randomness that would differ between runs, and notice what is left."""

import contextlib
import inspect
import itertools
import random
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import data

from everyrank._base.imports import wrap
from everyrank._tools.compare.inside.callers import called_by_reader, readers_line
from everyrank._tools.compare.inside.notes import Notes
from everyrank._tools.compare.records import Epoch, Seed, Split

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_SEEDERS: tuple[Callable[[int], None], ...] = (random.seed, np.random.seed)
_randomness: "Randomness"


class Randomness:
    def __init__(self, notes: Notes, begin_epoch: Callable[[Epoch], None]) -> None:
        self.begin_epoch = begin_epoch
        self.notes, self.process = notes, notes.process
        self.device: torch.device | None = None
        self.state: tuple[int, ...] = ()
        self.shuffles: Counter[int] = Counter()
        self.times_set: Counter[int] = Counter()

    def install(self) -> None:
        global _randomness
        _randomness = self
        # A script without a seed gets one. Its ranks still differ from each other, as they would.
        torch.manual_seed(self.process.rank)
        np.random.seed(self.process.rank)
        for owner, name in ((random, "seed"), (np.random, "seed")):
            wrap(owner, name, self._unnoticed)
        for owner in (torch, torch.random):
            wrap(owner, "manual_seed", self._seed)
        for name in (*_DROPOUTS, "feature_alpha_dropout"):
            wrap(torch.nn.functional, name, self._dropout)
        wrap(torch.nn.functional, "scaled_dot_product_attention", self._attention)
        for owner in (data, data.dataset):
            wrap(owner, "random_split", self._split)
        wrap(data.DataLoader, "__iter__", self._load)
        wrap(data.RandomSampler, "__iter__", self._shuffle)
        wrap(data.DistributedSampler, "__iter__", self._deal)
        wrap(data.DistributedSampler, "set_epoch", self._set_epoch)

    def look(self, place: str) -> None:
        """Blame ``place`` if random numbers were drawn since the last look."""
        state, self.state = self.state, self._now()
        moved = tuple(now for was, now in zip(state, self.state, strict=False) if now != was)
        if moved and place and self.notes.has_begun:
            self.notes.step.draws[place] = hash(moved)

    def look_in_loader(self, place: str) -> None:
        if self.state != self._now():  # Workers would trip over each other's posts.
            (self.process.channel.folder / f"{self.process.rank}.drew").touch()
        self.look(place)

    def switch_off(self, rate: float) -> None:
        step = self.notes.step
        if rate and torch.is_grad_enabled():
            step.dropout.add(float(rate))
            if step.masks is None:
                step.masks = zlib.crc32(self._torch_states()[-1])

    def _torch_states(self) -> list[bytes]:
        states = [torch.get_rng_state()]
        if self.device and self.device.type != "cpu" and data.get_worker_info() is None:
            states.append(torch.get_device_module(self.device).get_rng_state(self.device))
        return [state.numpy().tobytes() for state in states]

    def _now(self) -> tuple[int, ...]:
        """A number for the state of each global generator."""
        numpy: Any = np.random.get_state()
        others = hash(random.getstate()[1]), zlib.crc32(numpy[1].tobytes(), numpy[2])
        return *others, *map(zlib.crc32, self._torch_states())

    def _unnoticed(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.look("the training loop")
        result = function(*args, **kwargs)
        self.look("")
        return result

    def _seed(self, manual_seed: Callable[..., Any], seed: int) -> Any:
        facts = self.notes.facts
        facts.seed = Seed(int(seed), readers_line(), called_by_reader())
        facts.first_seed = facts.first_seed or facts.seed
        return self._unnoticed(manual_seed, seed)

    def _dropout(self, dropout: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(dropout).bind(*args, **kwargs)
        call.apply_defaults()
        self.switch_off(call.arguments["p"] * bool(call.arguments["training"]))
        return dropout(**call.arguments | {"training": False})

    def _attention(self, attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) > 4:
            self.switch_off(args[4])
            return attend(*args[:4], 0.0, *args[5:], **kwargs)
        self.switch_off(kwargs.pop("dropout_p", 0.0))
        return attend(*args, **kwargs)

    def _split(self, split: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        parts = split(*args, **kwargs)
        held_out = [int(index) for part in sorted(parts, key=len)[:-1] for index in part.indices]
        self.notes.facts.splits.append(Split(readers_line(), sum(map(len, parts)), held_out))
        return parts

    def _load(self, begin: Callable[..., Any], loader: Any) -> Any:
        dataset, collate = loader.dataset, loader.collate_fn
        if not isinstance(dataset, data.IterableDataset):
            vars(loader)["dataset"] = _SeededSamples(dataset)
        loader.collate_fn = _Watched(collate)
        try:
            return self._unnoticed(begin, loader)
        finally:
            vars(loader).update(dataset=dataset, collate_fn=collate)

    def _shuffle(self, shuffle: Callable[..., Any], sampler: Any) -> Iterator[int]:
        order = self._unnoticed(list, shuffle(sampler))
        yield from self._share(order) if len(order) == len(sampler.data_source) else order

    def _set_epoch(self, set_epoch: Callable[..., Any], sampler: Any, *a: Any, **k: Any) -> None:
        self.times_set[id(sampler)] += 1
        set_epoch(sampler, *a, **k)

    def _deal(self, deal: Callable[..., Any], sampler: Any) -> Any:
        size, notes = len(sampler.dataset), self.notes
        shuffle = (int(sampler.seed), int(sampler.epoch)) if sampler.shuffle else None
        extra = sampler.total_size - size
        self.begin_epoch(Epoch(notes.calls, size, extra, shuffle, self.times_set[id(sampler)]))
        if shuffle and not self.process.orders.follows:
            generator = torch.Generator().manual_seed(sum(shuffle))
            self._share(torch.randperm(size, generator=generator).tolist())
        return deal(sampler)

    def _share(self, order: list[int]) -> list[int]:
        """Any shuffle is as good as another, so later runs take those of the first."""
        self.shuffles[size := len(order)] += 1
        file = self.process.channel.folder.with_name(f"order-{size}-{self.shuffles[size]}.npy")
        if self.process.orders.follows:
            return np.load(file).tolist() if file.exists() else order
        if self.process.rank == 0:
            np.save(file, np.array(order))
        return order


class _SeededSamples:
    """A dataset whose random crops and flips follow from the sample, whichever rank loads it."""

    def __init__(self, dataset: Any) -> None:
        self.__wrapped__ = dataset

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __len__(self) -> int:
        return len(self.__wrapped__)

    def __getitem__(self, index: Any) -> Any:
        with _seeded(index):
            return self.__wrapped__[index]

    def __getitems__(self, indices: list[Any]) -> Any:
        if not (at_once := getattr(self.__wrapped__, "__getitems__", None)):
            return [self[index] for index in indices]
        if isinstance(self.__wrapped__, data.Subset):
            return list(itertools.chain.from_iterable(map(self._one_of_subset, indices)))
        return at_once(indices)

    def _one_of_subset(self, index: Any) -> Any:
        with _seeded(self.__wrapped__.indices[index]):
            return self.__wrapped__.__getitems__([index])


@contextlib.contextmanager
def _seeded(index: Any) -> Iterator[None]:
    _randomness.look("the training loop")
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    seed = zlib.crc32(str(np.asarray(index).tolist()).encode())
    torch.default_generator.manual_seed(seed)
    for seed_with in _SEEDERS:
        seed_with(seed)
    _randomness.look("")
    try:
        yield
        _randomness.look_in_loader("")
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
        _randomness.look("")


class _Watched:
    """A ``collate_fn``, which is where a worker can say that it has drawn random numbers."""

    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate

    def __call__(self, samples: Any) -> Any:
        batch = self.collate(samples)
        _randomness.look_in_loader("the DataLoader")
        return batch
