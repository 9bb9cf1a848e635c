"""The run of resumable.py, in which one rank is killed after a step, and another during a save.

Start it in an empty folder. Each rank leaves its last weights there, to compare with another run's.
If the command stalls, this machine's name may not resolve: add --local-addr 127.0.0.1 after
torchrun.

export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
torchrun --standalone --nproc-per-node 2 --max-restarts 2 resumable_killed.py
"""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from resumable import Run, save, snapshot, train

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed

ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
CHECKPOINT = Path("checkpoint.pt")
steps: list[int] = []  # Those that this attempt has computed.


def report(ending: str) -> None:
    print(f"attempt {ATTEMPT}: steps {steps[0]} to {steps[-1]}, then {ending}", flush=True)


def die(when: str) -> None:
    report(f"rank {dist.get_rank()} is killed {when}")
    os.kill(os.getpid(), signal.SIGKILL)


class Trap:
    """Kills the process that tries to save it."""

    def __reduce__(self) -> Any:
        die("while it saves")


def sabotage(run: Run) -> bool:
    steps.append(run.step)
    dist.barrier()  # An accelerator may only have queued the step.
    if (ATTEMPT, run.step, dist.get_rank()) == (0, 13, 1):
        die("between two saves")
    if (ATTEMPT, run.step) == (1, 20):
        state = snapshot(run)
        if dist.get_rank() == 0:
            save(state | {"trap": Trap()}, CHECKPOINT)
    return False


def main() -> None:
    if sys.platform == "win32":
        sys.exit("On Windows torchrun can't stop a waiting rank, so run this under WSL.")
    device = init_distributed()
    if dist.get_rank() == 0 and (remains := CHECKPOINT.with_suffix(".unfinished")).exists():
        print(f"attempt {ATTEMPT}: finds {remains}, and ignores it", flush=True)
    run = Run()
    train(run, CHECKPOINT, lambda: sabotage(run))
    torch.save(run.weights(), f"weights_{dist.get_rank()}.pt")
    if dist.get_rank() == 0:
        report(f"the run is complete, on {device.type}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
