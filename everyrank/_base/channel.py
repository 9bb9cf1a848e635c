"""The one way in which ranks report: JSON records, by key, in a folder or in a job's store.

A record that each rank posts has the key ``RANK.KIND``.
"""

import contextlib
import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

if TYPE_CHECKING:
    from torch.distributed import Store

T = TypeVar("T")

_ABSENT = "absent"


class Channel(ABC):
    @abstractmethod
    def post(self, key: str, record: object = None) -> None:
        """Add or replace a record. A reader sees all of it or none."""

    @abstractmethod
    def has(self, *keys: str) -> bool: ...

    @abstractmethod
    def take(self, key: str) -> bool:
        """Remove a record. Of several processes that try, this is true for one."""

    @abstractmethod
    def _get(self, key: str) -> bytes | None: ...

    def read(self, key: str, kind: type[T]) -> T | None:
        text = self._get(key)
        record = json.loads(text) if text else None
        return None if record is None else msgspec.convert(record, kind, str_keys=True)

    def gather(self, name: str, ranks: Iterable[int], kind: type[T]) -> dict[int, T]:
        """Return the records of those of ``ranks`` that have posted one."""
        records = {rank: self.read(f"{rank}.{name}", kind) for rank in ranks}
        return {rank: record for rank, record in records.items() if record is not None}

    def has_all(self, name: str, ranks: Iterable[int]) -> bool:
        return self.has(*(f"{rank}.{name}" for rank in ranks))


class FolderChannel(Channel):
    """For the processes of one machine. It needs no port, and no PyTorch."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def post(self, key: str, record: object = None) -> None:
        partial = self.folder / f"{key}~"
        partial.write_text(_encode(record))
        _when_closed(lambda: partial.replace(self.folder / key))

    def post_over(self, spare: Path, key: str, record: object) -> None:
        """Post in the room that the file ``spare`` takes up, which works on a full disk."""
        partial = spare.replace(self.folder / f"{key}~")
        with partial.open("r+") as file:
            file.write(_encode(record))
            file.truncate()
        partial.replace(self.folder / key)

    def has(self, *keys: str) -> bool:
        return all((self.folder / key).exists() for key in keys)

    def take(self, key: str) -> bool:
        try:
            _when_closed((self.folder / key).unlink)
        except FileNotFoundError:
            return False
        return True

    def _get(self, key: str) -> bytes | None:
        try:
            return (self.folder / key).read_bytes()
        except (FileNotFoundError, PermissionError):  # Windows won't open what is being replaced.
            return None


class StoreChannel(Channel):
    """For a job on several machines. It works even if the backend is what is broken."""

    def __init__(self, store: "Store") -> None:
        self.store = store

    def post(self, key: str, record: object = None) -> None:
        self.store.set(key, _encode(record))

    def has(self, *keys: str) -> bool:
        return self.store.check(list(keys))

    def take(self, key: str) -> bool:
        return self.store.delete_key(key)

    def _get(self, key: str) -> bytes | None:
        # A plain get would block if the key's owner removed it just after it was seen.
        value = self.store.compare_set(key, _ABSENT, "")
        return None if value == _ABSENT.encode() else value

    def settle(self, key: str, record: object) -> None:
        """Post a record unless another rank has, so that all read the same."""
        self.store.compare_set(key, "", _encode(record))

    def leave(self, rank: int, wait_for: Collection[int], seconds: float) -> None:
        """Give those ranks time to read what they need: the store may end with this process."""
        with contextlib.suppress(RuntimeError):  # It has ended already.
            self.post(f"{rank}.left")
            wait_until(lambda: not wait_for or self.has_all("left", wait_for), seconds)


def polling() -> Iterator[float]:
    """Yield the seconds so far: often at first, and later too rarely to slow a job.

    A store's own wait can't be interrupted, and logs errors when it times out.
    """
    began = time.monotonic()
    while True:
        yield (waited := time.monotonic() - began)
        time.sleep(min(0.002 + waited / 50, 0.05))


def wait_until(done: Callable[[], object], seconds: float = math.inf) -> bool:
    for waited in polling():
        if (answer := bool(done())) or waited > seconds:
            break
    return answer


def _when_closed(change: Callable[[], object]) -> None:
    """Windows won't replace or remove a file while a reader has it open."""
    for waited in polling():
        try:
            change()
            return
        except PermissionError:
            if waited > 1:
                raise


def _encode(record: Any) -> str:
    # Not msgspec's own JSON, which refuses the lone surrogates that file names can hold.
    return json.dumps(msgspec.to_builtins(record))
