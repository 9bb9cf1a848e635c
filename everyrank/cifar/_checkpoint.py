"""One file that holds a whole run, so that the same command can carry on from it.

Only the machine of rank 0 reads and writes it, so a cluster needs no shared file system.
"""

import dataclasses
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from everyrank._base.atomic import remove_partials

from ._archive import DamagedError, load_verified
from ._flags import UsageError
from ._job import History, Job
from ._outputs import all_finite, serialize, write_output
from .data.dataset import Dataset, digest
from .engine.config import Config

FILE_NAME = "checkpoint.pt"
_FORMAT_VERSION = 2
_PARTS = {"run", "history", "state", "random"}
_ELSEWHERE = "name another --checkpoint-dir to start afresh"


@dataclass(frozen=True)
class Saved:
    history: History
    state: dict[str, Any]  # the engine's, from _gather_state
    random: list[dict[str, torch.Tensor]]  # each rank's generators, by device type


@dataclass(frozen=True)
class Checkpoint:
    """Where a run saves, what makes it that run, and what it had saved before this start."""

    path: Path
    run: dict[str, Any]
    found: Saved | None

    def save(self, saved: Saved) -> None:
        if not all_finite(saved.state["model"]):
            return  # the weights from before the run diverged are worth more
        content = {
            "format_version": _FORMAT_VERSION,
            "run": self.run,
            "history": vars(saved.history),
            "state": saved.state,
            "random": saved.random,
        }
        write_output("the checkpoint", self.path, serialize(content))


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Make ``folder``, and keep other runs out of it. A killed process's claim ends with it."""
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            with suppress(NotImplementedError):  # some cluster file systems have no locks
                stack.enter_context(FileLock(folder / ".lock", timeout=0))
        except Timeout:
            raise UsageError(
                f"another run is using --checkpoint-dir {folder}: stop it, or name another folder"
            ) from None
        except OSError as error:
            why = "it is a file; name a folder" if os.path.isfile(folder) else error.strerror
            raise UsageError(f"cannot use --checkpoint-dir {folder}: {why}") from None
        yield


def open_checkpoint(folder: Path, job: Job, data: Dataset) -> Checkpoint:
    """Look in a claimed folder, and refuse what is there unless ``job`` continues it."""
    path, found = folder / FILE_NAME, None
    stated = _describe_run(job, data)
    run = stated | _describe_implied(job.config)
    if path.exists():
        content = _read(path)
        _check_same_run(path, content["run"], stated if content["format_version"] == 1 else run)
        found = Saved(History(**content["history"]), content["state"], content["random"])
        done, last = len(found.history.step_losses), job.last_step(len(data.train.labels))
        if done > last:
            raise UsageError(
                f"{path} is at step {done:,}, but this command ends at step {last:,}: raise "
                f"--epochs or --max-steps, or {_ELSEWHERE}"
            )
    remove_partials(path.resolve())
    return Checkpoint(path, run, found)


def _describe_run(job: Job, data: Dataset) -> dict[str, Any]:
    """What decides the weights. Ranks, stage, engine and precision only decide how to get there."""
    run: dict[str, Any] = {
        "--recipe": job.recipe.name,
        "--seed": job.seed,
        "the data": f"{data.name} with hash {digest(data)}",
    }
    if job.recipe.own_optimizer:  # whose schedule is stretched over the whole run
        run["--epochs"] = job.epochs
    if job.experts:
        run["--moe"] = True
        for name, value in dataclasses.asdict(job.experts).items():
            if name not in ("ep_world_size", "param_group"):
                run[f"--{name.replace('_', '-')}"] = value
    for name, value in job.config.values.items():
        decides = name.startswith(("train_batch_size", "gradient_clip", "optimizer.", "scheduler."))
        decides |= (name, value) == ("gradient_allreduce_op", "sum")
        if decides and not name.endswith("torch_adam"):
            run[name] = value
    return json.loads(json.dumps(run))  # a tuple in a recipe equals a list in a file


def _describe_implied(config: Config) -> dict[str, Any]:
    """What decides the weights though no key of the config states it."""
    values = config.values
    implied: dict[str, Any] = {}
    if values.get("gradient_allreduce_op") == "sum":
        ranks = config.batch_size // (config.micro_batch_size * config.accumulation_steps)
        implied["the number of ranks whose gradients are summed"] = ranks
    decoupled = values.get("optimizer.params.adam_w_mode", True)
    if values.get("optimizer.type") == "AdamW" or decoupled:
        pytorchs = values.get("optimizer.params.torch_adam")
        if pytorchs and "optimizer.params.weight_decay" not in values:
            implied["the weight decay that torch_adam brings"] = 0.01
    return implied


def _check_same_run(path: Path, then: dict[str, Any], now: dict[str, Any]) -> None:
    names = [name for name in now | then if then.get(name) != now.get(name)]
    for model_flag in ("--recipe", "--moe"):
        if model_flag in names:  # the other differences follow from it
            names = [model_flag]
    if names:
        differences = "; ".join(
            f"{name} was {then.get(name, 'not set')} and is now {now.get(name, 'not set')}"
            for name in names
        )
        raise UsageError(
            f"{path} belongs to another run: {differences}. Repeat that run's settings, or "
            f"{_ELSEWHERE}"
        )


def _read(path: Path) -> dict[str, Any]:
    damaged = UsageError(
        f"{path} is damaged, or is not a checkpoint of this trainer: move it away, or {_ELSEWHERE}"
    )
    try:
        content = load_verified(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except DamagedError:
        raise damaged from None
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > _FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this everyrank reads up to version "
            f"{_FORMAT_VERSION}: upgrade everyrank, or {_ELSEWHERE}"
        )
    if version not in (1, _FORMAT_VERSION) or not content.keys() >= _PARTS:
        raise damaged
    return content
