"""What the CIFAR-10 scripts share: their images, which come through torchvision, and flags."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import torch
import torch.distributed as dist
from filelock import FileLock  # PyTorch installs it.

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
HUGGING_FACE = (
    "https://huggingface.co/datasets/uoft-cs/cifar10/resolve/"
    "0b2714987fa478483af9968de7c934580d0bb9a2/plain_text/{}-00000-of-00001.parquet"
)
SHA256 = {
    "train": "8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883",
    "test": "841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de",
}


def load(folder: Path | None, transform: Callable[..., Any] | None = None) -> list[Any]:
    """Return the training set and the test set. By default their pixels go from -1 to 1."""
    try:
        from torchvision import datasets, transforms
    except (ImportError, RuntimeError) as error:  # It is missing, or built for another PyTorch.
        say(f"Using everyrank's images in place of torchvision's: {error}", file=sys.stderr)
        return from_the_course(folder, transform or scale)
    if transform is None:
        transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.5)])
    if folder is None and os.environ.get("EVERYRANK_CIFAR10"):  # A lesson has the images already.
        return from_the_course(None, transform)

    folder = folder or Path("data")
    if not (folder / "train").is_dir():
        download(folder)
    if (folder / "train").is_dir():  # train/<class>/ and test/<class>/
        return [datasets.ImageFolder(folder / split, transform) for split in ("train", "test")]
    return [datasets.CIFAR10(folder, train, transform) for train in (True, False)]


def download(folder: Path) -> None:
    """Fetch the images unless they are there. Ranks that share a disk wait for the first."""
    from torchvision.datasets import CIFAR10

    if folder.is_file():
        sys.exit(f"{folder} is a file. Unpack it, and name the folder that holds the images.")
    if folder.is_dir() and not os.access(folder, os.W_OK):  # A shared copy, which can't be locked
        return
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "download.lock"):
        if (folder / "train").is_dir():
            return
        if not any((folder / name).exists() for name in (CIFAR10.base_folder, CIFAR10.filename)):
            try:
                return from_hugging_face(folder)
            except (ImportError, OSError, RuntimeError) as error:
                print(f"Hugging Face: {error}. Trying the authors' slower host.", file=sys.stderr)
        try:
            CIFAR10(folder, download=True)
        except (OSError, RuntimeError) as error:
            sys.exit(f"CIFAR-10 could not be downloaded: {error}. Name a copy with --data.")


def from_hugging_face(folder: Path) -> None:
    """Unpack its two tables of PNG files into class folders."""
    import pyarrow.parquet

    with tempfile.TemporaryDirectory(dir=folder) as unfinished:
        for split, checksum in SHA256.items():
            table = Path(unfinished, f"{split}.parquet")
            print(f"Downloading CIFAR-10's {split} images into {folder}", file=sys.stderr)
            torch.hub.download_url_to_file(HUGGING_FACE.format(split), str(table), checksum)
            for number, row in enumerate(pyarrow.parquet.read_table(table).to_pylist()):
                image = Path(unfinished, split, CLASSES[row["label"]], f"{number:05}.png")
                image.parent.mkdir(parents=True, exist_ok=True)
                image.write_bytes(row["img"]["bytes"])
        for split in ("test", "train"):  # Once train/ is there, everything is.
            Path(unfinished, split).rename(folder / split)


def from_the_course(folder: Path | None, transform: Callable[..., Any]) -> list[Any]:
    from everyrank.cifar import lesson_data, load_cifar10

    data = load_cifar10(folder) if folder else lesson_data()
    say(f"images: {data.name}{', not CIFAR-10' if data.generated else ''}")
    return data.with_transform(transform)


def scale(image: Any) -> torch.Tensor:
    """Do what the two transforms in ``load`` do."""
    return (torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous() / 255 - 0.5) / 0.5


def parse_flags(epochs: int, config: Path | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    add = parser.add_argument
    add("--data", type=Path, help="class folders, or torchvision's root (default: ./data)")
    add("--epochs", type=positive, default=epochs, help="passes over the data (%(default)s)")
    add("--log-interval", type=positive, default=250, help="updates in a printed loss (250)")
    add("--max-steps", type=positive, help="stop after so many updates, without scoring")
    if config:
        add("--deepspeed_config", dest="config", default=str(config), help="a JSON file")
        add("--local_rank", help="the deepspeed launcher passes this, and it is ignored")
    args = parser.parse_args()
    if config and not os.path.isfile(args.config):
        parser.error(f"There is no config {args.config}. Name one with --deepspeed_config.")
    return args


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"give a whole number above 0, not {text!r}")
    return int(text)


def say(line: str, file: TextIO | None = None) -> None:
    """Print on rank 0, with a group or before there is one."""
    if (dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))) == 0:
        print(line, file=file, flush=True)
