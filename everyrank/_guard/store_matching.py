"""Compare an operation with the peers' before the backend gets it.

The first rank to arrive leaves its call in a slot of the store, and each later one gets that call
back. That is a round trip for each call, so a job on one machine moves to shared memory.
"""

import contextlib
import functools
import json
import os
import uuid
import zlib
from collections.abc import Hashable, Iterator
from pathlib import Path

import torch.distributed as dist

from everyrank._guard.link import Link, NoAnswer
from everyrank._guard.matching import Matcher
from everyrank._trace.call_log import CallLog
from everyrank._trace.records import Op, Terms

# One server answers every rank's every call. A larger job's calls are compared when it stalls.
MOST_RANKS = 64
_SLOTS = 8192


class StoreMatcher:
    def __init__(self, link: Link, call_log: CallLog) -> None:
        self.link, self.call_log = link, call_log
        self.seen: dict[int, str] = {}
        self.matcher: Matcher | None = None
        self.all_share = self.settled = False
        self.memory: int | None = None

    def meet(self) -> None:
        """Take a step towards sharing memory. It has no name on any disk, and needs Linux."""
        if self.settled or not hasattr(os, "memfd_create"):
            return
        link, size = self.link, self.call_log.world_size
        if self.call_log.rank == 0 and self.memory is None:
            self.memory = os.memfd_create(name := f"everyrank-{uuid.uuid4().hex}")
            link.post("memory", (f"/proc/{os.getpid()}/fd/{self.memory}", name))
        if self.matcher is None and (found := link.read("memory", tuple[str, str])):
            with contextlib.suppress(OSError):
                if found[1] in os.readlink(found[0]):  # On another machine, it is another's file.
                    self.matcher = Matcher(Path(found[0]), self.call_log.rank, size)
            link.count("sharing" if self.matcher else "apart")
        self.all_share = link.read("sharing", int) == size
        self.settled = self.all_share or link.has("apart")

    def close(self) -> None:
        if self.memory is not None:
            os.close(self.memory)
        self.memory, self.settled = None, True

    def agrees(self, op: Op) -> bool:
        if len(op.series.ranks) < 2:
            return True
        if self.matcher and not self._by_size(op):
            if not self.matcher.agrees(
                op, op.terms if self.call_log.strict else _essence(op.terms)
            ):
                return False
            if self.all_share:
                return True
        if op.on_device:
            # The host must stay ahead of its device. A later call is held back instead.
            self.link.tell(functools.partial(self._compare_late, op))
            return True
        with contextlib.suppress(NoAnswer):
            return self.link.ask(functools.partial(self._compare, op))
        return True

    def _compare_late(self, op: Op, store: dist.Store) -> None:
        if not self._compare(op, store):
            self.call_log.refuse(op)

    def _compare(self, op: Op, store: dist.Store) -> bool:
        agreed = True
        for key, claim in self._claims(op):
            name, number = _spelt(key)
            slot, label = (number + op.index) % _SLOTS, f"{name} {op.index}"
            found, mine = self.seen.get(slot, ""), f"{label}\n{claim}"
            for _ in range(2):  # The slot may hold an old call that this rank had no part in.
                found = store.compare_set(f"slot/{slot}", found, mine).decode()
                if (theirs := found.partition("\n"))[0] == label:
                    agreed &= self._fit(op, claim, theirs[2])
                    break
            self.seen[slot] = found
        return agreed

    def _claims(self, op: Op) -> Iterator[tuple[Hashable, str]]:
        if self._by_size(op):
            yield op.series, str(op.bytes)
        else:
            yield op.series, _claim(op.terms, self.call_log.strict)
        for pair, elements in op.shares:
            yield (op.series, pair), str(elements)

    def _fit(self, op: Op, mine: str, theirs: str) -> bool:
        if self._by_size(op):
            return int(mine) <= int(theirs) if op.name == "send" else int(mine) >= int(theirs)
        return mine == theirs

    def _by_size(self, op: Op) -> bool:
        """Gloo delivers a message into any buffer that has room for it."""
        return op.series.kind == "message" and not (self.call_log.strict or op.on_device)


_essence = functools.lru_cache(4096)(Terms.essence)


@functools.lru_cache(4096)
def _spelt(key: Hashable) -> tuple[str, int]:
    text = json.dumps(key)
    return text, zlib.crc32(text.encode())


@functools.lru_cache(4096)
def _claim(terms: Terms, strict: bool) -> str:
    return str(zlib.crc32(json.dumps(terms if strict else terms.essence()).encode()))
