"""The folders of DeepSpeed's calls for saving and loading. Only rank 0's machine needs them."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from everyrank._base.atomic import atomic_write
from everyrank.cifar._archive import DamagedError, load_verified

from .config import ConfigError

T = TypeVar("T")
Folder = str | os.PathLike[str]

_VERSION = 1
_FILE_NAME, _LATEST = "engine.pt", "latest"


def on_rank_0(work: Callable[[], T]) -> T:
    """Collective. Every rank gets the result, or the error, and so none is left waiting."""
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = work()
        except Exception as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def save_whole(content: Any, path: Path) -> None:
    buffer = io.BytesIO()  # Writing to a full disk itself, torch.save hides the reason.
    torch.save(content, buffer)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path.resolve()) as file:
        file.write(buffer.getbuffer())


def write_checkpoint(content: dict[str, Any], folder: Folder, tag: str, latest: bool) -> None:
    save_whole(content | {"format_version": _VERSION}, Path(folder, tag, _FILE_NAME))
    if latest:
        with atomic_write(Path(folder, _LATEST)) as file:
            file.write(tag.encode())


def read_checkpoint(folder: Folder, tag: object) -> tuple[str, dict[str, Any]] | None:
    """The file's path and content, or None if no tag is given and nothing has been saved."""
    if tag is None:
        if not (latest := Path(folder, _LATEST)).exists():
            print(f"no checkpoint was loaded: there is no {latest}")
            return None
        tag = latest.read_text(encoding="utf-8").strip()
    path = Path(folder, str(tag), _FILE_NAME)
    if not path.exists() and any(path.parent.glob("*model_states.pt")):
        raise ConfigError(
            f"{path.parent} was written by DeepSpeed itself, whose files this engine can't read: "
            "load it with deepspeed.initialize, or give its weights to the model before initialize"
        )
    try:
        content = load_verified(path, trusted=True)  # As in DeepSpeed, client_state is any object.
    except DamagedError as error:
        raise ConfigError(
            f"{path} is damaged, or its client_state needs a class that this program lacks "
            f"({error.__cause__!r}): load another tag"
        ) from None
    if (version := content.get("format_version")) != _VERSION:
        raise ConfigError(
            f"{path} has format version {version}, and this everyrank reads version {_VERSION}: "
            "use the everyrank that saved it"
        )
    return str(path), content
