"""Hear when this process's default group is made, and when it is destroyed."""

import contextlib
from collections.abc import Callable, Iterator

import torch.distributed as dist


@contextlib.contextmanager
def on_default_group(
    made: Callable[[dist.ProcessGroup], object], destroyed: Callable[[], object]
) -> Iterator[None]:
    """Of nested blocks, the outer hears first of a new group, and last of its end."""
    c10d, listening = dist.distributed_c10d, True
    real = c10d._update_default_pg

    def update(group: dist.ProcessGroup | None) -> None:
        if listening and group is None:
            destroyed()
        real(group)
        if listening and group is not None:
            made(group)

    c10d._update_default_pg = update  # type: ignore[assignment]
    try:
        yield
    finally:
        # Whoever has wrapped this function since may put it back later.
        c10d._update_default_pg, listening = real, False
