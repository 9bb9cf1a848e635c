"""What the rungs share, and none of it parallelism: their flags, and what they print."""

import argparse
import contextlib
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

SIZES = {
    "width": (64, "the size of a token's vector"),
    "depth": (4, "the number of transformer blocks"),
    "heads": (4, "attention heads in a block"),
    "length": (64, "tokens in a passage"),
    "batch_size": (16, "passages in a step, over all ranks"),
    "steps_per_epoch": (4, "optimizer steps in an epoch"),
    "epochs": (2, "passes over the data"),
}


def parse_flags(**more: tuple[int, str]) -> argparse.Namespace:
    """Read the sizes, and ``more`` of them. Each is given as its default and its help."""
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--lr", type=float, default=0.002, help="the learning rate")
    for name, (default, meaning) in (SIZES | more).items():
        flag = "--" + name.replace("_", "-")
        parser.add_argument(flag, type=positive, default=default, metavar="N", help=meaning)
    args = parser.parse_args()
    if args.width % args.heads:
        parser.error(f"--width is {args.width}. Make it a multiple of --heads, {args.heads}.")
    return args


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"give a whole number above 0, not {text!r}")
    return int(text)


def divide(total: int, parts: int, what: str) -> int:
    """Divide exactly, or stop. Unequal shares would silently change the loss."""
    if total % parts:
        sys.exit(f"{what} is {total}, and can't be split {parts} ways. Use a multiple of {parts}.")
    return total // parts


class Report:
    """Prints each step's loss on rank 0, and at the end the job's speed and memory.

    A job that resumes from a checkpoint passes the number of steps that were ``done`` before.
    """

    def __init__(self, args: argparse.Namespace, device: torch.device, done: int = 0) -> None:
        self.tokens, self.device, self.done = args.batch_size * args.length, device, done
        self.times = [time.perf_counter()]

    def step(self, loss: torch.Tensor) -> None:
        value = loss.item()  # This waits for the device, so that the clock is right.
        self.times.append(time.perf_counter())
        say(f"step {self.done + len(self.times) - 1}: loss {value:.4f}")

    def finish(self) -> None:
        if len(self.times) == 1:
            say(f"All {self.done} steps were done already. To go on, raise --epochs.")
            return
        times = self.times[1:] if len(self.times) > 2 else self.times  # The first step warms up.
        say(f"{self.tokens * (len(times) - 1) / (times[-1] - times[0]):,.0f} tokens/s")
        size, what = peak_memory(self.device)
        most = torch.tensor(size / 1e6, device=self.device)
        dist.all_reduce(most, op=dist.ReduceOp.MAX)
        say(f"peak memory: {most.item():,.0f} MB a rank ({what})" if size else what)
        dist.barrier()  # A backend's thread that is still busy when Python exits aborts the rank.


def peak_memory(device: torch.device) -> tuple[int, str]:
    """Return the most bytes that this rank has used, and what was counted."""
    if device.type != "cpu":
        with contextlib.suppress(RuntimeError):  # Not every accelerator keeps count.
            return torch.accelerator.max_memory_allocated(device), "tensors on its device"
    if sys.platform != "linux":
        return 0, "peak memory: without a GPU, it is measured on Linux only"
    # Not getrusage, whose peak begins at that of the process that started this one.
    kilobytes = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return int(kilobytes) * 1024, "the whole process"


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)
