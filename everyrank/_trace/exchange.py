"""Swap recordings, through the job's store, with whichever other ranks are recording.

A collective would hang if only some ranks record. So each says that it is recording when it
begins, and at the end waits only for those that have said so.
"""

import contextlib
import uuid
from collections.abc import Iterator
from typing import NamedTuple

import torch.distributed as dist

from everyrank._base.channel import StoreChannel, wait_until
from everyrank._trace.call_log import now
from everyrank._trace.events import Event
from everyrank._trace.recorder import Recording
from everyrank._trace.time_use import TimeUse

PATIENCE = 30.0
# A TCPStore drops a client that sends it more than 8 MiB at once.
_PIECE_BYTES = 2**20


class _Header(NamedTuple):
    time_use: TimeUse
    pieces: int


class Exchange:
    """A store that fails leaves a rank with its own recording, and does the job no harm."""

    def __init__(self, group: dist.ProcessGroup, block: str) -> None:
        """Ranks share their recordings if they give the same ``block``."""
        self.rank, self.size = group.rank(), group.size()
        # With a name for each recording, ranks needn't have made equally many before.
        self.name = uuid.uuid4().hex
        self.keys = [f"{self.rank}.recording"]
        self.channel: StoreChannel | None = None
        if self.size > 1:
            with contextlib.suppress(RuntimeError, TypeError):  # A fake group may have no store.
                store = dist.PrefixStore(f"everyrank/record/{block}", group.get_group_store())
                self.channel = StoreChannel(store)
                self.channel.post(self.keys[0], self.name)

    def swap(self, own: Recording) -> dict[int, Recording]:
        recordings, deadline = {self.rank: own}, now() + PATIENCE
        if (channel := self.channel) is None:
            return recordings
        with contextlib.suppress(RuntimeError):
            others = (rank for rank in range(self.size) if rank != self.rank)
            if not (names := channel.gather("recording", others, str)):
                return recordings
            self._post(channel, own)

            def wait_for(rank: int, key: str | None) -> None:
                """Wait for a key of a peer's, or for the peer to leave."""
                wait_until(
                    lambda: (
                        (key is not None and channel.has(key))
                        or channel.read(f"{rank}.recording", str) != names[rank]
                    ),
                    deadline - now(),
                )

            for rank, name in names.items():
                wait_for(rank, name)
                if recording := _read(channel, name):
                    recordings[rank] = recording
            deadline = now() + PATIENCE
            self._keep(channel, f"{self.name}.finished")
            answered = recordings.keys() - {self.rank}
            for rank in answered:
                wait_for(rank, f"{names[rank]}.finished")
            self.withdraw()
            if self.rank == 0:  # The store may end with this process.
                for rank in answered:
                    wait_for(rank, None)
        return recordings

    def withdraw(self) -> None:
        with contextlib.suppress(RuntimeError):
            while self.channel is not None and self.keys:
                self.channel.take(self.keys.pop())

    def _post(self, channel: StoreChannel, own: Recording) -> None:
        pieces = 0
        for pieces, events in enumerate(_in_pieces(own.events), 1):
            self._keep(channel, f"{self.name}.{pieces}", events)
        self._keep(channel, self.name, _Header(own.time_use, pieces))

    def _keep(self, channel: StoreChannel, key: str, record: object = None) -> None:
        self.keys.append(key)
        channel.post(key, record)


def _read(channel: StoreChannel, name: str) -> Recording | None:
    if (header := channel.read(name, _Header)) is None:
        return None
    events: list[Event] = []
    for number in range(1, header.pieces + 1):
        if (piece := channel.read(f"{name}.{number}", list[Event])) is None:
            return None  # Its rank has run out of patience.
        events += piece
    return Recording(events, header.time_use)


def _in_pieces(events: list[Event]) -> Iterator[list[Event]]:
    piece, size = [], 0
    for event in events:
        piece.append(event)
        size += 150 + len(event.name) + 8 * len(event.group)
        if size > _PIECE_BYTES:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece
