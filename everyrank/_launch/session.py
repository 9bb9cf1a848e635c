"""The public ``Session``."""

import itertools
import sys
import weakref
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Self

import torch

from everyrank._launch import namespace
from everyrank._launch.limits import checked_world_size
from everyrank._launch.shipping import Call
from everyrank._launch.supervisor import Supervisor
from everyrank._trace.timeline import record_launches_only
from everyrank.accelerator import as_timedelta, find_place


class Session:
    """Ranks that keep their variables from one piece of code to the next.

    .. code-block:: python

       with Session(2) as ranks:
           ranks["step"] = 10
           ranks.run("import torch.distributed as dist; x = step * dist.get_rank()")
           ranks["x"]  # [0, 10]

    An error says whether the variables survived it. If they didn't, the next call starts new
    ranks. :doc:`/notebooks` has the rules, and ``%%ranks``, which is the same for cells.

    Args:
        world_size: The number of ranks, at most 128.
        device: A device type, as for :func:`init_distributed`.
    """

    __module__ = "everyrank"

    def __init__(self, world_size: int = 2, device: str | torch.device | None = None) -> None:
        if find_place() is not None:
            raise RuntimeError(
                "A Session starts its own ranks, but a launcher has started this process as one. "
                "Run it with plain python, or use launch."
            )
        self.world_size, self._device = checked_world_size(world_size), device
        self._closed, self._numbers = False, itertools.count(1)
        self._begin()

    def _begin(self) -> None:
        self._ranks = Supervisor(self.world_size, self._device, lives=True)
        self._end = weakref.finalize(self, self._ranks.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self,
        code: str | Callable[..., Any],
        *args: Any,
        on: int | Iterable[int] | None = None,
        timeout: float | timedelta | None = None,
    ) -> list[Any]:
        """Run source text in the ranks' variables, and return each rank's last expression.

        Or call a function with ``args``. As under :func:`launch`, it works on copies of the
        caller's variables. ``on`` picks some ranks, and ``timeout`` is as for ``launch``.
        """
        if callable(code):
            return self._call(Call(code, args), on, timeout)
        if not isinstance(code, str) or args:
            raise TypeError("run takes source text alone, or a function and its arguments.")
        namespace.compile_cell(code, name := f"<run {next(self._numbers)}>")
        return self._call(Call(namespace.evaluate, (code, name)), on, timeout)

    def __setitem__(self, name: str, value: Any) -> None:
        """Give each rank a copy of ``value``, as the variable ``name``."""
        self._call(Call(namespace.assign, ({name: value},), {name: value}))

    def __getitem__(self, name: str) -> list[Any]:
        """Return each rank's variable ``name``."""
        return self._call(Call(namespace.look_up, (name,)))

    def debug(self) -> None:
        """Open pdb where the last call's exception was raised, on that rank."""
        self._ranks.post_mortem()

    def restart(self) -> None:
        """End the ranks, and forget their variables. The next call starts new ones."""
        self._end()
        self._closed = False
        self._begin()

    def close(self) -> None:
        """End the ranks."""
        self._closed = True
        self._end()

    def _call(
        self,
        call: Call,
        on: int | Iterable[int] | None = None,
        timeout: float | timedelta | None = None,
    ) -> list[Any]:
        if self._closed:
            raise RuntimeError("This session is closed. Call restart(), or make another.")
        every = range(self.world_size)
        chosen = list(every if on is None else on if isinstance(on, Iterable) else [on])
        if not chosen or any(type(rank) is not int or rank not in every for rank in chosen):
            raise ValueError(f"Choose ranks from 0 to {self.world_size - 1}, not {on!r}.")
        limit = as_timedelta(timeout)
        if self._ranks.ended:
            self.restart()
            print(f"everyrank: starting {self.world_size} new ranks.", file=sys.stderr, flush=True)
        record_launches_only()
        results = self._ranks.call(
            call, limit, absent=[rank for rank in every if rank not in chosen]
        )
        return [results[rank] for rank in chosen]
