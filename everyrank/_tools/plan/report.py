"""Rank the layouts, and put them on one screen."""

import math
import textwrap
from collections import Counter

from everyrank._tools.plan import advice, timing
from everyrank._tools.plan.request import GB, Request
from everyrank._tools.plan.results import ALLOWANCE, KINDS, Layout, Plan, Rehearsal, Survey

_WIDTH = 100
_HEADINGS = ("peak", "weights", "grads", "optim", "activ", "logits", "buffers", "sent")
# An estimate can't tell apart what is closer than this. Room to spare then counts, and traffic.
_AS_FAST = 1.03


def best_first(found: list[Rehearsal], request: Request) -> list[Rehearsal]:
    def time_use(each: Rehearsal) -> float:
        return timing.step_seconds(each, request) * each.shape.tensor or 1e-12

    fitting = [each for each in found if each.peak <= advice.usable(request)]
    fastest = min(map(time_use, fitting), default=1.0)
    fitting.sort(
        key=lambda each: (
            math.floor(math.log(time_use(each) / fastest, _AS_FAST)),
            each.peak > 0.9 * advice.usable(request),
            each.shape.checkpointing,
            timing.sent_bytes(each),
        )
    )
    return fitting + sorted((each for each in found if each not in fitting), key=lambda e: e.peak)


def make_plan(
    survey: Survey, request: Request, found: list[Rehearsal], notes: list[str], instead: str
) -> Plan:
    layouts, best = [_layout(each, request) for each in found], found[0]
    paragraphs = [
        _fill(_headline(survey, request, best.trained)),
        _table(layouts, (survey.batch or 1) * survey.length if survey.length else None),
        _fill(_assumptions(request)),
        "\n".join(_fill(f"Note: {note}") for note in notes),
        _fill(advice.largest_item(best, request)),
        instead
        or f"Recommended: {advice.label(best.shape)}.\n{textwrap.indent(best.code, '    ')}",
    ]
    text = "\n\n".join(filter(None, paragraphs))
    return Plan(survey.parameters, best.trained, advice.usable(request), layouts, notes, text)


def _layout(found: Rehearsal, request: Request) -> Layout:
    sizes: Counter[str] = Counter()
    for call, count in found.collectives.items():
        sizes[call.name] += count * call.bytes
    return Layout(
        found.shape.name,
        found.shape.checkpointing,
        found.peak,
        found.peak <= advice.usable(request),
        found.memory,
        dict(sizes),
        timing.sent_bytes(found),
        timing.step_seconds(found, request),
        found.shape.devices // found.shape.tensor,
        found.code,
    )


def _headline(survey: Survey, request: Request, trained: int) -> str:
    parts = [f"{survey.name}, {_count(survey.parameters)} parameters"]
    if request.lora or trained != survey.parameters:
        parts.append(
            f"{_count(trained)} trained" + f" by LoRA of rank {request.lora}" * bool(request.lora)
        )
    parts.append(f"on {request.devices:,} x {advice.amount(request.memory)}.")
    sizes = [f"{name} {size:,}" for name in ("batch", "length") if (size := vars(survey)[name])]
    each = f" A rank has {' and '.join(sizes)}." if sizes else ""
    return f"{', '.join(parts)}{each} Precision {request.precision}, optimizer {request.optimizer}."


def _table(layouts: list[Layout], tokens: int | None) -> str:
    is_large = max(layout.peak_bytes for layout in layouts) >= 2 * GB
    unit, name = (GB, "GB") if is_large else (GB // 1000, "MB")
    rows = [
        [
            f"{name} a rank",
            "ckpt",
            "fits",
            *_HEADINGS,
            "step s",
            "tokens/s" if tokens else "batch/s",
        ]
    ]
    for layout in layouts:
        sizes = (layout.peak_bytes, *map(layout.memory.__getitem__, KINDS), layout.sent_bytes)
        rate = layout.batches * (tokens or 1) / layout.step_seconds if layout.step_seconds else 0
        marks = ["yes" if flag else "no" for flag in (layout.checkpointing, layout.fits)]
        numbers = [f"{size / unit:.1f}" for size in sizes]
        rows.append([layout.name, *marks, *numbers, f"{layout.step_seconds:.3g}", _count(rate)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        row[0].ljust(widths[0])
        + "".join(c.rjust(w + 1) for c, w in zip(row[1:], widths[1:], strict=True))
        for row in rows
    )


def _assumptions(request: Request) -> str:
    within, between = request.links
    links = f"{within:g} GB/s within a machine"
    if request.devices > request.per_machine:
        links += f" of {request.per_machine}, {between:g} GB/s a device between machines"
    text = (
        f"Fits means at most {advice.amount(advice.usable(request))}: {ALLOWANCE:.0%} is kept for "
        "the context, the backend and fragmentation. The kinds are as at the peak. Times are "
        f"estimates, at {request.tflops:g} TFLOP/s"
    )
    if request.devices > 1:
        text += f", {links} and {timing.HOP_SECONDS * 1e6:g} us a hop. Only tensor parallelism's "
        text += "traffic and broadcasts are taken not to overlap with arithmetic"
    return f"{text}."


def _count(number: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def _fill(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False)
