"""The public ``plan``."""

import dataclasses
import os
from collections.abc import Callable
from importlib import import_module
from typing import Any

from everyrank._launch.shipping import Call
from everyrank._launch.supervisor import Supervisor
from everyrank._tools.plan import advice, report
from everyrank._tools.plan.request import PlanError, Request, Shape, bytes_in
from everyrank._tools.plan.results import Plan, Rehearsal

# Each has its own copy of transformers.
_MOST_WORKERS = 2


def plan(
    model: str | os.PathLike[str] | Callable[..., Any],
    *,
    devices: int,
    memory: float | str,
    length: int | None = None,
    batch: int | None = None,
    per_machine: int = 8,
    precision: str = "mixed",
    optimizer: str = "adamw",
    lora: int | None = None,
    tflops: float = 400,
    links: tuple[float, float] = (200, 50),
) -> Plan:
    """Say whether a model's training step fits on ``devices``, and in which layouts.

    It rehearses the step on fake tensors, in other processes, so it needs no accelerator and
    leaves this process as it is. Print the result for the screen that ``everyrank plan`` shows.

    Args:
        model: A Hugging Face name, a folder or a ``config.json``. Or a function, or
            ``"file.py:function"``, that returns ``(model, inputs, loss)``.
        devices: How many there are in all.
        memory: That of one device, in GB, or as ``"80GB"`` or ``"80GiB"``.
        length: The tokens in a sequence. The default is 2,048, or the model's limit if less.
        batch: The sequences that a rank takes at once. The default is 1.
        per_machine: The devices in one machine.
        precision: ``"mixed"`` keeps float32 weights and computes in bfloat16. ``"bfloat16"`` and
            ``"float32"`` use one type throughout.
        optimizer: ``"adamw"``, ``"sgd"``, or ``"momentum"`` for SGD with it.
        lora: Train only adapters of this rank, on every linear layer.
        tflops: The arithmetic that one device sustains, for the estimate of time.
        links: A device's GB/s within a machine and between machines, for the same estimate.

    Raises:
        ValueError: An argument is wrong, or the model can't be built or rehearsed.
    """
    source = model if callable(model) else os.fspath(model)
    size, speeds = bytes_in(memory), (links[0], links[1])
    request = Request(
        source,
        devices,
        size,
        length,
        batch,
        per_machine,
        precision,
        optimizer,
        lora,
        tflops,
        speeds,
    )
    workers = min(_MOST_WORKERS, os.cpu_count() or 1)
    with Supervisor(workers, "cpu", explain=False) as session:
        if isinstance(survey := session.call(Call(_work, ("survey", request)))[0], str):
            raise PlanError(survey)

        def rehearse(tasks: list[tuple[Request, Shape]]) -> list[list[Rehearsal] | str]:
            shares = session.call(Call(_work, ("take_turns", tasks, workers)))
            return [shares[n % workers][n // workers] for n in range(len(tasks))]

        results = rehearse([(request, shape) for shape in survey.shapes])
        found = [each for result in results if not isinstance(result, str) for each in result]
        if not found:
            raise PlanError(f"{survey.name} can't be rehearsed: {results[0]}")
        notes = survey.notes + _failures(survey.shapes, results)
        notes += dict.fromkeys(note for each in found for note in each.notes)
        found, instead = report.best_first(found, request), ""
        if found[0].peak > advice.usable(request):
            instead = advice.what_would_fit(
                found,
                dataclasses.replace(request, batch=survey.batch, length=survey.length),
                lambda tasks: [None if isinstance(r, str) else r[0] for r in rehearse(tasks)],
            )
    return report.make_plan(survey, request, found, notes, instead)


def _work(name: str, *args: Any) -> Any:
    return getattr(import_module("everyrank._tools.plan.worker"), name)(
        *args
    )  # It is slow to import.


def _failures(shapes: list[Shape], results: list[list[Rehearsal] | str]) -> list[str]:
    failed: dict[str, list[str]] = {}
    for shape, result in zip(shapes, results, strict=True):
        if isinstance(result, str):
            failed.setdefault(result, []).append(advice.label(shape))
    return [f"{' and '.join(names)} can't be rehearsed: {why}" for why, names in failed.items()]
