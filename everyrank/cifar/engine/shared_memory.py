"""Average DDP's gradients through shared memory, when all ranks are CPUs of one machine.

Gloo goes through TCP and two more threads, which for a small model takes longer than the forward
and backward passes together. DeepSpeed takes the same shortcut on the CPU, in C++.
"""

import contextlib
import os
import select
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# Every rank reads every other's gradients, which stops paying when there are many.
_MOST_RANKS = 8


def average_through_shared_memory(ddp: DistributedDataParallel, timeout: int) -> bool:
    """Switch ``ddp`` over if that is possible, and say whether it was. Every rank must call it.

    A rank then waits at most ``timeout`` seconds for another's gradients.
    """
    parameters = [p for p in ddp.parameters() if p.requires_grad]
    plain = all(p.device.type == "cpu" and p.dtype == torch.float32 for p in parameters)
    if not plain or not 1 < dist.get_world_size() <= _MOST_RANKS or sys.platform == "win32":
        return False
    elements = sum(p.numel() for p in parameters)
    with contextlib.ExitStack() as cleanup:
        box: list[Any] = [None]
        if dist.get_rank() == 0:
            with contextlib.suppress(OSError):
                box = [_prepare(cleanup, elements)]
        dist.broadcast_object_list(box, src=0)
        # A shared disk would show the folder on another machine too, but not share its pipes.
        if not _everywhere(box[0] is not None and box[0][1] == os.uname() and box[0][0].is_dir()):
            return False
        ddp.register_comm_hook(_Exchange(box[0][0], elements, timeout), _Exchange.average)
        dist.barrier()  # Once all have opened the files, their names can go, and nothing is left.
    return True


def _prepare(cleanup: contextlib.ExitStack, elements: int) -> tuple[Path, Any]:
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=memory)))
    # Written out, so that a full disk is an error now rather than a crash later.
    (folder / "gradients").write_bytes(bytes(2 * dist.get_world_size() * elements * 4))
    for rank in range(dist.get_world_size()):
        os.mkfifo(folder / str(rank))
    return folder, os.uname()


def _everywhere(condition: bool) -> bool:
    votes = torch.tensor(int(condition))
    dist.all_reduce(votes, dist.ReduceOp.MIN)
    return bool(votes)


class _Exchange:
    def __init__(self, folder: Path, elements: int, timeout: int) -> None:
        self.rank, size, self.timeout = dist.get_rank(), dist.get_world_size(), timeout
        shared = torch.from_file(
            str(folder / "gradients"), shared=True, size=2 * size * elements, dtype=torch.float32
        )
        # Two sets of rows take turns, so that a quick rank can't overwrite what a slow one reads.
        self.now, self.next = shared.view(2, size, elements)
        self.inbox = os.open(folder / str(self.rank), os.O_RDONLY | os.O_NONBLOCK)
        dist.barrier()
        peers = [rank for rank in range(size) if rank != self.rank]
        self.outboxes = [os.open(folder / str(rank), os.O_WRONLY) for rank in peers]
        os.set_blocking(self.inbox, True)
        for descriptor in (self.inbox, *self.outboxes):
            weakref.finalize(self, os.close, descriptor)

    def average(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        gradients = bucket.buffer()
        rows = self.now[:, : len(gradients)]
        self.now, self.next = self.next, self.now
        torch.div(gradients, len(rows), out=rows[self.rank])
        self._meet()
        torch.add(rows[0], rows[1], out=gradients)  # One order of sums, so ranks agree to the bit.
        for row in rows[2:]:
            gradients += row
        done: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        done.set_result(gradients)
        return done

    def _meet(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            for outbox in self.outboxes:
                os.write(outbox, b".")
            if all(self._receive() for _ in self.outboxes):
                return
        raise RuntimeError("Connection closed by peer: a rank left while gradients were averaged")

    def _receive(self) -> bytes:
        # A second at a time, so that a pause of the whole job, as by Ctrl-Z, doesn't count.
        for _ in range(self.timeout):
            if select.select([self.inbox], [], [], 1)[0]:
                return os.read(self.inbox, 1)
        raise RuntimeError(f"Timed out after {self.timeout} s of waiting for a rank's gradients")
