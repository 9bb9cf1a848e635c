"""Launch while TMPDIR, a small disk of its own, fills up. Print each outcome as JSON."""

import contextlib
import json
import os
import signal
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist

from everyrank import launch

FILLER = Path(tempfile.gettempdir(), "filler")


def fill():
    with contextlib.suppress(OSError), FILLER.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def after_filling(ending):
    dist.barrier()
    if dist.get_rank() == 0:
        fill()
    for _ in range(600):  # onto pages of the explainer's shared file that nobody has touched
        dist.all_reduce(torch.ones(1))
    if dist.get_rank() == 1 and ending == "raise":
        raise KeyError("its own error")
    if dist.get_rank() == 1 and ending == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if ending != "return":
        dist.barrier()


def outcome(*call):
    try:
        return launch(*call)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        FILLER.unlink(missing_ok=True)


outcomes = {ending: outcome(after_filling, ending) for ending in ("raise", "die", "return")}
fill()
outcomes["before"] = outcome(dist.get_rank)
outcomes["afterwards"] = outcome(dist.get_rank)
print(json.dumps(outcomes))
