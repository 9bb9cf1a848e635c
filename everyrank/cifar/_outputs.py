"""What a run leaves: its report, and files that are checked first and replaced only whole."""

import dataclasses
import io
import json
import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from everyrank._base.atomic import atomic_write

from ._flags import UsageError
from ._job import Job, Outcome
from .data.dataset import Dataset

_REPORT_VERSION = 1


def check_outputs(outputs: Mapping[str, Path | None], keep: Mapping[str, Path | None]) -> None:
    """Fail now, not after training, if an output can't be written or would replace a file."""
    taken = {os.path.realpath(path): name for name, path in keep.items() if path}
    for flag, path in outputs.items():
        if path is None:
            continue
        problem = _why_unwritable(path)
        if not problem and (owner := taken.get(os.path.realpath(path))):
            problem = f"that would overwrite {owner}"
        if problem:
            raise UsageError(f"cannot write {flag} {path}: {problem}")
        taken[os.path.realpath(path)] = flag


def write_output(name: str, path: Path, content: bytes) -> None:
    try:
        with path.open("ab") if _is_stream(path) else atomic_write(path.resolve()) as file:
            file.write(content)
    except OSError as error:
        raise UsageError(f"cannot write {name} {path}: {error.strerror}") from None


def serialize(value: Any) -> bytes:
    """Save to memory: writing to a full disk itself, torch.save hides the reason."""
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def all_finite(weights: Mapping[str, torch.Tensor]) -> bool:
    return all(tensor.isfinite().all() for tensor in weights.values())


def _why_unwritable(path: Path) -> str | None:
    try:
        if path.is_dir():
            return "it is a folder; name a file"
        if path.exists() and not os.access(path, os.W_OK):
            return "it is read-only"
        if _is_stream(path):
            return None
        if not (folder := path.resolve().parent).is_dir():
            return f"the folder {folder} does not exist"
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        return error.strerror
    except RuntimeError:
        return "it is a link that leads back to itself"
    return None


def _is_stream(path: Path) -> bool:
    """A pipe or a device, which must be written to and never replaced."""
    return path.exists() and not path.is_file()


def build_report(job: Job, data: Dataset, outcome: Outcome, world_size: int) -> dict[str, Any]:
    rows, history = outcome.confusion, outcome.history
    losses, per_epoch = history.step_losses, job.steps_per_epoch(len(data.train.labels))
    epochs = [losses[start : start + per_epoch] for start in range(0, len(losses), per_epoch)]
    test_images = sum(map(sum, rows))
    return {
        "format_version": _REPORT_VERSION,
        "accuracy": sum(row[label] for label, row in enumerate(rows)) / test_images,
        "test_images": test_images,
        "train_images": len(data.train.labels),
        "train_seconds": history.train_seconds,
        "images_per_second": len(losses) * job.config.batch_size / history.train_seconds,
        "epoch_losses": _without_nan([sum(epoch) / len(epoch) for epoch in epochs]),
        "evaluations": history.evaluations,
        "class_accuracy": {
            name: row[label] / sum(row) if any(row) else None
            for label, (name, row) in enumerate(zip(data.classes, rows, strict=True))
        },
        "confusion": rows,
        "data": data.name,
        "data_source": data.source,
        "recipe": job.recipe.name,
        "epochs": job.epochs,
        "steps": len(losses),
        "skipped_steps": outcome.skipped_steps,
        "resumed_at": history.resumed_at,
        "seed": job.seed,
        "world_size": world_size,
        "engine": job.engine,
        "stage": job.config.stage,
        "dtype": job.config.precision,
        "moe": dataclasses.asdict(job.experts) if job.experts else None,
        "device": outcome.device,
        "torch": str(torch.__version__),
        "config": job.config.values,
        "step_losses": _without_nan(losses),
    }


def as_json(report: dict[str, Any]) -> bytes:
    return (json.dumps(report, indent=2, default=str) + "\n").encode()


def summary(report: dict[str, Any]) -> str:
    lines = [
        f"  {name:<12}{'no images' if accuracy is None else format(accuracy, '6.1%')}"
        for name, accuracy in report["class_accuracy"].items()
    ]
    if skipped := report["skipped_steps"]:
        lines.append(f"{skipped:,} of {report['steps']:,} steps were skipped after an overflow")
    lines += [
        f"accuracy {report['accuracy']:.2%} on {report['test_images']:,} test images "
        f"of {report['data']}",
        f"trained in {report['train_seconds']:.1f} s at {report['images_per_second']:,.0f} "
        f"images/s on {report['world_size']} x {report['device']}",
    ]
    return "\n".join(lines)


def _without_nan(losses: list[float]) -> list[float | None]:
    """JSON has no word for NaN or infinity."""
    return [loss if math.isfinite(loss) else None for loss in losses]
