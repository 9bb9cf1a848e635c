"""Shared memory in which ranks compare an operation before the backend sees it.

Gloo aborts on some mismatches and silently miscomputes others, so they must never reach it. Each
rank posts a digest of its call and then reads its peers'. Of two ranks that differ, the later one
therefore always notices, and nobody has to wait for anybody.
"""

import functools
import mmap
import os
import threading
import zlib
from collections.abc import Hashable, Iterable
from pathlib import Path

from everyrank._trace.records import Op, Terms

_ROWS = 1 << 16  # A row is reused after this many operations on a series.


class Matcher:
    def __init__(self, path: Path, rank: int, world_size: int) -> None:
        self.rank, self.world_size = rank, world_size
        size = _ROWS * world_size * 8
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT)
        try:
            if hasattr(os, "posix_fallocate"):  # Or a full disk would be a SIGBUS, later.
                os.posix_fallocate(descriptor, 0, size)
            elif os.fstat(descriptor).st_size < size:
                os.ftruncate(descriptor, size)
            self.words = memoryview(mmap.mmap(descriptor, size)).cast("Q")
        finally:
            os.close(descriptor)
        self.fence = threading.Lock()

    def agrees(self, op: Op, terms: Terms | None = None) -> bool:
        """Post ``op``, and say whether all peers that have got this far made the same call."""
        agreed = self._compare(op.series, op.index, terms or op.terms, op.series.ranks)
        for pair, elements in op.shares:
            agreed &= self._compare((op.series, pair), op.index, elements, pair)
        return agreed

    def _compare(self, key: Hashable, index: int, claim: Hashable, ranks: Iterable[int]) -> bool:
        lap, row = divmod(_digest(key) + index, _ROWS)
        # The upper half says which operation this is, the lower half what is claimed of it.
        label = _digest((key, lap)) | 1
        word, first = label << 32 | _digest(claim), row * self.world_size
        self.words[first + self.rank] = word
        with self.fence:  # Taking a lock keeps the processor from reading before it has written.
            pass
        for rank in ranks:
            theirs = self.words[first + rank]
            if theirs != word and theirs >> 32 == label:
                return False
        return True


@functools.lru_cache(4096)
def _digest(value: Hashable) -> int:
    return zlib.crc32(repr(value).encode())  # hash() differs between fresh processes.
