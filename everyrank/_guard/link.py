"""The job's store, behind a thread of its own, so that nothing waits long if it stops answering."""

import functools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import torch.distributed as dist

from everyrank._base.channel import StoreChannel
from everyrank._trace.sites import THREAD_NAME

T = TypeVar("T")

_PATIENCE = 2.0
_MOST_WAITING = 1000


class NoAnswer(Exception):
    """The store is gone, or too slow just now."""


class Link(StoreChannel):
    def __init__(self, connect: Callable[[], dist.Store]) -> None:
        store: Any = _Remote(self)
        super().__init__(store)
        self.lost = False
        self._overdue: Future[Any] | None = None
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=self._serve, args=(connect,), name=THREAD_NAME, daemon=True
        )
        self._thread.start()

    def ask(self, job: Callable[[dist.Store], T]) -> T:
        if self.lost or (self._overdue and not self._overdue.done()):
            raise NoAnswer
        future: Future[T] = Future()
        self._jobs.put((job, future))
        try:
            return future.result(_PATIENCE)
        except TimeoutError:
            self._overdue = future
            raise NoAnswer from None

    def tell(self, job: Callable[[dist.Store], object]) -> None:
        """Have a job done later, or never if the store is far behind."""
        if not self.lost and self._jobs.qsize() < _MOST_WAITING:
            self._jobs.put((job, Future()))

    def count(self, key: str) -> int:
        """Add one to a number that starts at zero, and return it."""
        return int(self.store.add(key, 1))

    def close(self) -> None:
        # A thread that comes back from PyTorch's C++ while Python shuts down aborts the process.
        self._jobs.put(None)
        self._thread.join(_PATIENCE)
        self.lost = True

    def _serve(self, connect: Callable[[], dist.Store]) -> None:
        try:
            store = connect()
        except Exception:
            self.lost = True
        for job, future in iter(self._jobs.get, None):
            try:
                if not self.lost:
                    future.set_result(job(store))
                    continue
            except Exception:  # PyTorch logs each failure at length, so one is enough.
                self.lost = True
            future.set_exception(NoAnswer())


class _Remote:
    def __init__(self, link: Link) -> None:
        self._link = link

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def _call(self, method: str, *args: Any) -> Any:
        return self._link.ask(lambda store: getattr(store, method)(*args))


def own_connection(store: dist.Store) -> dist.Store:
    """A TCP client serves one call at a time, and the program's may be waiting for a key.

    The copy doesn't keep the server alive, so a later group finds the port as it would without us.
    """
    return store if port_of(store) is None else store.clone()


def port_of(store: dist.Store) -> int | None:
    """Return None unless it is a TCP store."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.port if isinstance(store, dist.TCPStore) else None
