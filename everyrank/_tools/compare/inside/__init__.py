"""Record a script's first steps from within its processes, which call these two at their start."""

import os
import random
import time
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil

from everyrank._base.channel import FolderChannel, wait_until
from everyrank._tools.compare.records import VARIABLE, Orders

# How long a rank that has finished waits for the others.
_PATIENCE_SECONDS = 120
# A rank that is this far behind at the last step, and three steps' time more, waits for a peer.
_LAG_SECONDS = 10.0


class Process:
    def __init__(self) -> None:
        self.orders = msgspec.json.decode(os.environ[VARIABLE], type=Orders)
        self.rank = int(os.environ.get("RANK", "0"))
        self.channel = FolderChannel(Path(self.orders.folder))

    def stop(self, why: str) -> NoReturn:
        self.channel.post(f"{self.rank}.stopped", why)
        self.wait_for_the_end()

    def all_agree(self, question: str, answer: bool, step_seconds: float) -> bool:
        """Through files, since a collective of ours could meet one of the script's."""
        ranks, seconds = range(self.orders.size), _LAG_SECONDS + 3 * step_seconds
        self.channel.post(f"{self.rank}.{question}", answer)
        if not wait_until(lambda: self.channel.has_all(question, ranks), seconds):
            self.stop(f"rank {self.rank} had taken all its steps, and another didn't follow")
        return all(self.channel.gather(question, ranks, bool).values())

    def wait_for_the_end(self) -> NoReturn:
        """Leaving now could cut off a peer's last collective. No ``finally`` gets to save."""
        until = time.monotonic() + _PATIENCE_SECONDS
        try:
            while time.monotonic() < until and psutil.pid_exists(self.orders.parent):
                time.sleep(0.1)
        finally:
            os._exit(1)


process: Process


def at_start() -> None:
    global process
    process = Process()
    random.seed(process.rank)


def after_torch() -> None:
    from everyrank._tools.compare.inside.recorder import Recorder

    Recorder(process).install()
