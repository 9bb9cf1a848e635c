"""How a timeline's cost grows with its length: recording, selecting and drawing."""

import contextlib
import io
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from _report import machine

from everyrank import figures, launch, record, span


def steps(count: int) -> None:
    x, peer = torch.ones(1), 1 - dist.get_rank()
    for step in range(count):
        with span("step"):
            (dist.send if step % 2 == peer else dist.recv)(x, peer, tag=step)
            with span("average"):
                dist.all_reduce(x)


def seconds(job: Callable[..., object], *args: object, **options: object) -> float:
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        job(*args, **options)
    return time.perf_counter() - began


if __name__ == "__main__":
    print(f"Two ranks; a message with a new tag, and an all-reduce, in each step. {machine()}")
    for count in (10, 1000, 2000, 4000):
        with record() as timeline:
            running = seconds(launch, steps, count, device="cpu")
        selecting = seconds(timeline.collectives, during="step")
        drawing = seconds(figures.show_timeline, timeline, title="Steps", alt="Steps")
        if count > 10:  # The first round pays for imports.
            print(f"{count} steps: run {running:.2f} s, select {selecting:.3f}, draw {drawing:.2f}")
