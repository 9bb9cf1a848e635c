"""Put a limit on calls that have none, or that overrun their own: name look-ups and backends."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_abandoned: list[threading.Thread] = []


def within(seconds: float, call: Callable[[], T]) -> T:
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        _abandoned.append(thread)
        raise TimeoutError(f"no answer in {seconds:g} s")
    return outcome.result()


def any_abandoned() -> bool:
    return any(thread.is_alive() for thread in _abandoned)
