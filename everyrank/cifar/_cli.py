"""The trainer's command: check everything, train on the ranks, and write the results."""

import argparse
import math
import os
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import torch

from everyrank import RankError, launch
from everyrank._base.errors import NoRoomError
from everyrank._launch.client import uses_fork
from everyrank._launch.devices import ALONE, Setup, decide, say_once
from everyrank._launch.limits import check_room
from everyrank.accelerator import Place, collective_backend, find_place, in_scheduler

from ._checkpoint import FILE_NAME, Checkpoint, claim, open_checkpoint
from ._export import as_export
from ._flags import UsageError, build_parser, idle_flags, plan
from ._job import Job, Outcome
from ._outputs import (
    all_finite,
    as_json,
    build_report,
    check_outputs,
    serialize,
    summary,
    write_output,
)
from ._roll_call import roll_call
from ._timeout import SilentRankError
from ._train import train
from .data import find_cifar10, load_cifar10, named_path
from .data.dataset import DataError, Dataset, is_complete
from .data.download import download
from .engine.config import ConfigError

_EXPLAINED = (ConfigError, DataError, FloatingPointError, SilentRankError, UsageError)


def main(argv: Sequence[str] | None = None, prog: str = "everyrank cifar") -> int:
    args = build_parser(prog).parse_args(argv)
    try:
        with ExitStack() as stack:
            _run(args, stack)
    except (*_EXPLAINED, RankError) as error:
        # A rank's traceback adds nothing to an error that explains itself.
        cause = error.__cause__
        print(f"error: {cause if isinstance(cause, _EXPLAINED) else error}", file=sys.stderr)
        return 1
    except NoRoomError as error:
        print(f"error: --nproc={error.world_size} {error.problem}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        hint = ": the same command resumes from the last save" if args.checkpoint_dir else ""
        print(f"interrupted{hint}", file=sys.stderr)
        return 130
    return 0


def _run(args: argparse.Namespace, stack: ExitStack) -> None:
    place, world_size, setup = _ranks(args.nproc)
    device = setup.device.type
    if device != "cpu" and not collective_backend(device):
        raise UsageError(
            f"the trainer needs collectives, which PyTorch lacks on {device}: unset "
            "EVERYRANK_DEVICE to train on the CPU"
        )
    if not place or place.rank == 0:
        _announce_device(setup, world_size, place)  # before the data, which may take minutes
    if place:
        os.environ.update(setup.mask)
    if place and "OMP_NUM_THREADS" not in os.environ:
        # Unlike torchrun, the deepspeed launcher leaves every rank to take all of the cores.
        torch.set_num_threads(max(1, torch.get_num_threads() // place.local_size))
    if place and place.rank > 0:
        # All ranks run rank 0's call, so its job, data and checkpoint reach them with no disk.
        roll_call(place)
        launch(train, None, None, None, world_size=world_size)
        return

    try:
        job, data, checkpoint = _prepare(args, stack, world_size, device)
    except _EXPLAINED as error:
        if place:
            with suppress(UsageError):  # the same error, as worded for the other ranks
                roll_call(place, refusal=str(error))
        raise
    if place:
        roll_call(place, checkpoint=checkpoint.path if checkpoint else None)
    _announce(args, job, data, world_size, checkpoint)
    outcome = launch(train, job, data, checkpoint, world_size=world_size)[0]
    _deliver(args, job, data, outcome, world_size)


def _prepare(
    args: argparse.Namespace, stack: ExitStack, world_size: int, device: str
) -> tuple[Job, Dataset, Checkpoint | None]:
    plan(args, world_size, device)  # before the data, which may take minutes to fetch
    if folder := args.checkpoint_dir:
        stack.enter_context(claim(folder))
    keep = {
        "--data": args.data,
        "EVERYRANK_CIFAR10": named_path(),
        "--deepspeed_config": args.deepspeed_config,
        "the checkpoint": folder and folder / FILE_NAME,
    }
    check_outputs({"--report": args.report, "--export": args.export}, keep)
    data = _load(args)
    job = plan(args, world_size, device, len(data.train.labels))
    return job, data, open_checkpoint(folder, job, data) if folder else None


def _ranks(asked: int | None) -> tuple[Place | None, int, Setup]:
    """This process's place in a launcher's job, the number of ranks, and what one runs on."""
    try:
        if place := find_place():
            if asked not in (None, place.world_size):
                raise UsageError(
                    f"--nproc is {asked}, but the launcher started {place.world_size} ranks: "
                    "leave --nproc out"
                )
            return place, place.world_size, decide(place)
        if asked is None:
            asked = 1 if decide(ALONE).device.type == "cpu" else torch.accelerator.device_count()
        setup, fork = decide(Place(0, asked, 0, asked, scheduled=in_scheduler())), uses_fork()
    except (ValueError, RuntimeError) as error:
        raise UsageError(str(error)) from None
    check_room(asked, fork)
    return None, asked, setup


def _load(args: argparse.Namespace) -> Dataset:
    if path := download() if args.download else args.data:
        return load_cifar10(path, progress=True)
    if data := find_cifar10(progress=True):
        return data
    raise DataError("no CIFAR-10 to train on: pass --data PATH, or --download to fetch it")


def _announce_device(setup: Setup, ranks: int, place: Place | None) -> None:
    """Nobody should find out after an hour that their GPU was idle."""
    kind = setup.device.type
    if kind != "cpu" and not setup.is_shared:
        print(f"training on {ranks} x {kind}", flush=True)
        return
    if not setup.note:
        return
    where = "THE CPU" if kind == "cpu" else f"A SHARED {kind.upper()} DEVICE"
    print("=" * 80, f"TRAINING ON {where}", sep="\n", flush=True)
    say_once(setup.note)
    count, built = torch.accelerator.device_count(), torch.accelerator.current_accelerator()
    if built and count < (place.local_size if place else ranks) and collective_backend(built.type):
        fewer = f"{count} rank(s) on each machine" if place else f"--nproc {count}"
        print(f"One rank for each {built.type} device should be faster: use {fewer}.")
    print("=" * 80, flush=True)


def _announce(
    args: argparse.Namespace, job: Job, data: Dataset, ranks: int, checkpoint: Checkpoint | None
) -> None:
    config, images, test_images = job.config, len(data.train.labels), len(data.test.labels)
    partial = "" if is_complete(data) else " (the whole set has 50,000 and 10,000)"
    lines = [
        f"{data.name}: {images:,} training and {test_images:,} test images{partial}",
        f"from {data.source}",
        f"recipe {job.recipe.name}, engine {job.engine}, stage {config.stage}, {config.precision}",
        f"batch {config.batch_size} = micro-batch {config.micro_batch_size} x accumulation "
        f"{config.accumulation_steps} x ranks {ranks}",
    ]
    if idle := idle_flags(args):
        lines.append(f"without effect (there is no --moe): {', '.join(idle)}")
    if checkpoint and checkpoint.found:
        done, last = len(checkpoint.found.history.step_losses), job.last_step(images)
        lines.append(f"resuming from {checkpoint.path}: {done:,} of {last:,} steps are done")
    print(*lines, sep="\n", flush=True)


def _deliver(
    args: argparse.Namespace, job: Job, data: Dataset, outcome: Outcome, ranks: int
) -> None:
    report = build_report(job, data, outcome, ranks)
    print(summary(report), flush=True)
    problems = []
    files = {"--report": (args.report, as_json(report))}
    withheld = ", so nothing was exported" if args.export else ""
    # An earlier loss may be infinite in a healthy run: fp16 skips such a step.
    if not (math.isfinite(outcome.history.step_losses[-1]) and all_finite(outcome.weights or {})):
        problems.append(
            f"training diverged{withheld}: the loss is not finite at step {report['steps']:,}. "
            "Lower the learning rate"
        )
    elif outcome.skipped_steps == report["steps"]:
        problems.append(
            f"every step overflowed and was skipped{withheld}: train for longer, lower "
            '"fp16.initial_scale_power" or "fp16.loss_scale", or use --dtype bf16'
        )
    elif outcome.weights:
        files["--export"] = (args.export, serialize(as_export(outcome.weights, job.experts)))
    for flag, (path, content) in files.items():
        try:
            if path:
                write_output(flag, path, content)
        except UsageError as error:  # the other file may still be written
            problems.append(str(error))
    if problems:
        raise UsageError("; ".join(problems))
