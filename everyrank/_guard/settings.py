"""What ``everyrank watch`` tells the processes under it. They inherit it in their environment."""

import dataclasses
import json
import os

VARIABLE = "EVERYRANK_WATCH"


@dataclasses.dataclass(frozen=True)
class Settings:
    out: str | None = None
    keep_running: bool = False
    stall: float = 30.0
    guest: str | None = None
    """A module whose ``at_start`` and ``after_torch`` each process calls. It has the last word."""


def inherited() -> Settings | None:
    text = os.environ.get(VARIABLE)
    return Settings(**json.loads(text)) if text else None
