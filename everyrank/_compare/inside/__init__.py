"""Record a script's first steps from within its processes, which call these two at their start."""

import os
import random
import time
from pathlib import Path
from typing import NoReturn

import msgspec
import psutil

from everyrank._compare.files import Guard
from everyrank._compare.records import VARIABLE, Orders
from everyrank._watch.channel import FolderChannel

# How long a rank that has finished waits for the others.
_PATIENCE_SECONDS = 120


class Process:
    def __init__(self) -> None:
        self.orders = msgspec.json.decode(os.environ[VARIABLE], type=Orders)
        self.rank = int(os.environ.get("RANK", "0"))
        self.channel = FolderChannel(Path(self.orders.folder))
        self.guard = Guard(self.channel.folder, self._protect)

    def stop(self, why: str) -> NoReturn:
        self.channel.post(f"{self.rank}.stopped", why)
        self.wait_for_the_end()

    def wait_for_the_end(self) -> NoReturn:
        """Leaving now could cut off a peer's last collective. No ``finally`` gets to save."""
        until = time.monotonic() + _PATIENCE_SECONDS
        try:
            while time.monotonic() < until and psutil.pid_exists(self.orders.parent):
                time.sleep(0.1)
        finally:
            os._exit(1)

    def _protect(self, change: str) -> None:
        self.stop(f"it was about to {change}. Point it at a new folder")


process: Process


def at_start() -> None:
    global process
    process = Process()
    process.guard.install()
    random.seed(process.rank)


def after_torch() -> None:
    from everyrank._compare.inside.recorder import Recorder

    Recorder(process).install()
