"""End a run whose ranks wait too long for each other, and name the rank that has stopped.

A collective's own timeout doesn't say who was missing. So each rank counts seconds in the job's
store, from a thread that goes on while the rank waits: the count of a stopped process stands still.
"""

import itertools
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as dist

from everyrank import current_device
from everyrank._base.channel import StoreChannel
from everyrank._base.errors import follows_from_a_peer
from everyrank._base.phrases import name_ranks
from everyrank._trace.sites import THREAD_NAME

_PULSE_SECONDS = 1.0
# Less than a launch waits for the cause, after one rank has failed because another one left.
_LISTEN_SECONDS = 2.5


class SilentRankError(RuntimeError):
    """Ranks gave up waiting. The message names those that no longer answer."""


@contextmanager
def limited_waits(seconds: int) -> Iterator[None]:
    """A block in which a rank waits at most so long for the others. Every rank enters it."""
    world = dist.group.WORLD
    assert world is not None
    if current_device().type == "cpu":  # An accelerator's backend has a watchdog of its own.
        world.set_timeout(timedelta(seconds=seconds))
    channel = StoreChannel(world.get_group_store())
    with _pulse(channel):
        try:
            yield
        except RuntimeError as error:
            waited = "Timed out" in str(error) or follows_from_a_peer(error)
            if waited and (silent := _silent_ranks(channel)):
                raise SilentRankError(
                    f"rank {dist.get_rank()} gave up waiting for {name_ranks(silent)}, from which "
                    "nothing is heard. Look for a process that was stopped or killed, or a machine "
                    "that is lost. With --checkpoint-dir, the same command resumes from the last "
                    "save"
                ) from error
            raise


@contextmanager
def _pulse(channel: StoreChannel) -> Iterator[None]:
    key, ended = f"{dist.get_rank()}.pulse", threading.Event()

    def count() -> None:
        with suppress(RuntimeError):  # The store has ended with rank 0.
            for beat in itertools.count():
                channel.post(key, beat)
                if ended.wait(_PULSE_SECONDS):
                    return

    # By that name, the explainer of hangs knows that this thread can't wake the rank.
    threading.Thread(target=count, name=THREAD_NAME, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _silent_ranks(channel: StoreChannel) -> list[int]:
    others = [rank for rank in range(dist.get_world_size()) if rank != dist.get_rank()]
    before = channel.gather("pulse", others, int)
    time.sleep(_LISTEN_SECONDS)
    after = channel.gather("pulse", others, int)
    return [rank for rank in others if before.get(rank) == after.get(rank)]
