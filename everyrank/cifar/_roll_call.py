"""Before a launcher's job trains, all its ranks learn whether rank 0 can start.

A rank that just left would keep those on other machines waiting until their timeout.
"""

import os
import socket
from pathlib import Path

import torch.distributed as dist

from everyrank._base.channel import StoreChannel, wait_until
from everyrank.accelerator import Place, meet

from ._flags import UsageError

_LEAVING_SECONDS = 3.0


def roll_call(place: Place, refusal: str | None = None, checkpoint: Path | None = None) -> None:
    """Raise on every rank if the job must not start. Only rank 0's arguments count."""
    channel, ranks = StoreChannel(meet(place, "cpu")), range(place.world_size)

    def hear(*keys: str) -> None:
        patience = dist.constants.default_pg_timeout.total_seconds()
        if not wait_until(lambda: channel.has(*keys), patience):
            raise UsageError(f"a rank did not answer in {patience:.0f} s: read the others' output")

    if place.rank == 0:
        channel.post("checkpoint", checkpoint and str(checkpoint))
    hear("checkpoint")
    path, host = channel.read("checkpoint", str), socket.gethostname()
    channel.post(f"{place.rank}.holder", host if path and os.path.exists(path) else None)
    if place.rank == 0:
        hear(*(f"{rank}.holder" for rank in ranks))
        holders = channel.gather("holder", ranks, str)
        problem = refusal and f"rank 0, on {host}: {refusal}"
        if holders and 0 not in holders:
            problem = (
                f"{path} is on {holders[min(holders)]}, but not on {host}, where rank 0 is: copy "
                "it there, or name another --checkpoint-dir to start afresh"
            )
        channel.post("problem", problem)
    hear("problem")
    if problem := channel.read("problem", str):
        channel.leave(place.rank, ranks, _LEAVING_SECONDS)
        raise UsageError(problem)
