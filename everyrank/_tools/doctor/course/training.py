"""A script: run the trainer's command on made-up images, and check that the model learns them."""

import json
import runpy
import sys
from pathlib import Path

import torch

from everyrank._launch.devices import ALONE, decide
from everyrank.accelerator import Place


def write_images(folder: Path) -> None:
    """Write CIFAR-10's binary files, in which each class is a pattern of blocks under noise."""
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(192, (10, 3, 4, 4), generator=generator)
    patterns = blocks.repeat_interleave(8, 2).repeat_interleave(8, 3).flatten(1)
    labels = torch.arange(400) % 10
    folder.mkdir()
    for name in (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"):
        pixels = patterns[labels] + torch.randint(64, (len(labels), 3072), generator=generator)
        rows = torch.cat([labels[:, None], pixels], dim=1).to(torch.uint8)
        (folder / f"{name}.bin").write_bytes(rows.numpy().tobytes())


def ranks() -> int:
    """One per accelerator and at least two, unless the second would cost us the accelerator."""
    kind = decide(ALONE).device.type
    size = 2 if kind == "cpu" else max(2, torch.accelerator.device_count())
    try:
        return size if decide(Place(0, size, 0, size)).device.type == kind else 1
    except RuntimeError:  # EVERYRANK_DEVICE forbids the CPU.
        return 1


def main() -> None:
    write_images(Path("data"))
    size = ranks()
    options = f"--nproc {size} --batch-size {8 * size} --epochs {size} --report report.json"
    sys.argv[1:] = ["--data", "data", *options.split()]
    try:
        runpy.run_module("everyrank.cifar", run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    accuracy = json.loads(Path("report.json").read_text(encoding="utf-8"))["accuracy"]
    if not accuracy > 0.9:
        sys.exit(f"The model learned too little: it gets {accuracy:.0%} of the test images right.")


if __name__ == "__main__":
    main()
