"""Read the lessons' runs as steps. The algorithms are the lessons' own, and none is repeated here.

Bars stand in columns, by the order of a rank's events. By the clock most would be too thin to read
or to click, and would differ from one build to the next.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from everyrank import Event, Timeline, span
from tools.stepper.recording import run_lesson

Cell = tuple[str, float]
"""What is written in a cell of a rank's row, and how full it is drawn."""


@dataclass
class Bar:
    label: str
    start: int
    end: int
    row: int = 0
    is_call: bool = False


@dataclass
class Step:
    """One thing that a rank did, what it held afterwards, and the bars that show it."""

    rank: int
    text: str
    cells: list[Cell]
    bars: list[Bar]


@dataclass
class Run:
    title: str
    holds: str
    headings: list[str]
    key: str
    before: list[list[Cell]]
    """Each rank's cells before the first step."""
    steps: list[Step]

    def __post_init__(self) -> None:
        self.steps.sort(key=lambda step: step.bars[0].start)


def ring() -> Run:
    lesson, timeline = run_lesson("ring_all_reduce", "launch(watch_ring")
    states = lesson["states"].tolist()  # By turn, rank and chunk.
    ranks = len(states[0])

    def cells(turn: int, rank: int) -> list[Cell]:
        return [(f"{bits:0{ranks}b}", bits.bit_count() / ranks) for bits in states[turn][rank]]

    def changed(turn: int, rank: Any) -> int:
        [chunk] = [i for i in range(ranks) if states[turn][rank][i] != states[turn + 1][rank][i]]
        return chunk

    steps = []
    for rank in range(ranks):
        sends, receives = (timeline.collectives(name, rank=rank) for name in ("send", "recv"))
        for turn, (send, receive) in enumerate(zip(sends, receives, strict=True)):
            left, came = changed(turn, send.peer), changed(turn, rank)
            copied = states[turn + 1][rank][came] == states[turn][receive.peer][came]
            verb, past = ("copy", "copied") if copied else ("add", "added")
            text = (
                f"sent chunk {left} to rank {send.peer}, "
                f"and {past} chunk {came} from rank {receive.peer}"
            )
            bars = [
                Bar(f"send {left} to {send.peer}", turn, turn + 1, is_call=True),
                Bar(f"{verb} {came} from {receive.peer}", turn, turn + 1, row=1),
            ]
            steps.append(Step(rank, text, cells(turn + 1, rank), bars))
    key = "A column is a turn. “send 3 to 1” sends chunk 3 to rank 1. Receives are in colour."
    before = [cells(0, rank) for rank in range(ranks)]
    return Run(
        "Ring all-reduce", "Each rank's vector, by chunk", _numbers(ranks), key, before, steps
    )


def ddp() -> Run:
    lesson, timeline = run_lesson("ddp_from_scratch", 'measure("Buckets"', _mark_gradients)
    layers = list(lesson["reference"])
    fills = {"none": 0.0, "own": 0.35, "sent": 0.65, "mean": 1.0}

    def read(rank: int) -> list[Step]:
        stages, column, buckets = ["none"] * len(layers), 0, 0
        steps = []

        def reach(stage: str, numbers: list[int], text: str, bar: Bar) -> None:
            for number in numbers:
                stages[number] = stage
            steps.append(Step(rank, text, [(each, fills[each]) for each in stages], [bar]))

        for event in _events(timeline, rank, "step 3"):
            if event.group:
                own = [number for number, stage in enumerate(stages) if stage == "own"]
                assert event.bytes == sum(p.nbytes for i in own for p in layers[i].parameters())
                text = (
                    f"started the all-reduce of bucket {buckets}, with layers "
                    f"{' and '.join(map(str, own))}, and did not wait for it"
                )
                bar = Bar(f"bucket {buckets}", column, len(layers) + 1, buckets + 1, is_call=True)
                reach("sent", own, text, bar)
                buckets += 1
            else:
                number = int(event.name.split()[1])
                text = f"computed the gradients of layer {number}"
                reach("own", [number], text, Bar(f"layer {number}", column, column + 1))
                column += 1
        text = "waited for the buckets, and unpacked their means"
        reach("mean", list(range(len(layers))), text, Bar("finish", column, column + 1))
        return steps

    ranks = _ranks(timeline)
    return Run(
        "Buckets in the backward pass",
        "Each rank's gradients, by layer",
        _numbers(len(layers)),
        "Work is in colour. An all-reduce, in grey, reaches from its call to the wait for it.",
        [[("none", 0)] * len(layers) for _ in ranks],
        [step for rank in ranks for step in read(rank)],
    )


def _mark_gradients(model: nn.Sequential) -> None:
    def watch(number: int, parameters: list[nn.Parameter]) -> None:
        def on_gradient(_: Tensor) -> None:
            if all(parameter.grad is not None for parameter in parameters):
                _mark(f"layer {number}")

        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(on_gradient)

    for number, layer in enumerate(model):
        watch(number, list(layer.parameters()))


def fsdp() -> Run:
    lesson, timeline = run_lesson("fsdp", 'run("blocks",', _mark_blocks)
    units, ranks = ["root", *lesson["reference"].blocks], _ranks(timeline)

    def cells(whole: set[str]) -> list[Cell]:
        return [("whole", 1) if unit in whole else ("shard", 1 / len(ranks)) for unit in units]

    def read(rank: int) -> list[Step]:
        events = _events(timeline, rank, "step 2")
        # A collective doesn't name its unit. Its size tells the root from a block, and blocks are
        # gathered in the order in which they run.
        to_gather = [event.name.split()[1] for event in events if not event.group]
        gathered: set[str] = set()
        steps, unit = [], "root"
        for column, event in enumerate(events):
            if event.name == "all_gather":
                gathered.add(new := "root" if event.bytes == lesson["R"] else to_gather.pop(0))
                label, text, whole = "AG", f"all-gathered the weights of {_unit(new)}", gathered
            elif event.name == "reduce_scatter":
                gathered.discard(unit := "root" if event.bytes == lesson["R"] else unit)
                label, whole = "RS", gathered
                text = f"freed {_unit(unit)}, and reduce-scattered its gradients"
            else:
                direction, unit, *in_use = event.name.split()
                gathered.remove(unit)
                label, whole = direction[0].upper() + unit, {*in_use, *gathered}
                text = f"ran the {direction} pass of {_unit(unit)}"
            bar = Bar(label, column, column + 1, int(bool(event.group)), bool(event.group))
            steps.append(Step(rank, text, cells(whole), [bar]))
        return steps

    return Run(
        "One FSDP step",
        "Each rank's weights: the root's, and each block's",
        units,
        "F2 and B2: block 2 forward and backward. AG: all-gather. RS: reduce-scatter.",
        [cells(set()) for _ in ranks],
        [step for rank in ranks for step in read(rank)],
    )


def _mark_blocks(model: Any) -> None:
    """Mark the end of each block's passes, with the units whose weights are whole just then."""
    units = {"root": model.head, **model.blocks}

    def mark(direction: str, name: str) -> None:
        whole = [n for n, unit in units.items() if not isinstance(next(unit.parameters()), DTensor)]
        _mark(" ".join([direction, name, *whole]))

    def after_forward(name: str, _block: nn.Module, inputs: tuple[Tensor], _out: Tensor) -> None:
        mark("forward", name)
        inputs[0].register_hook(lambda _: mark("backward", name))

    for name, block in model.blocks.items():
        block.register_forward_hook(functools.partial(after_forward, name))


def pipeline(schedule: str) -> Run:
    lesson = _pipeline_lesson()
    ranks, count = range(lesson["N"]), lesson["M"]
    kept: list[list[Cell]] = [[("none", 0)] * count for _ in ranks]
    before, steps = [list(cells) for cells in kept], []
    for rank, kind, _, micro, start, end in lesson["replays"][schedule]:
        if kind == "forward":
            kept[rank][micro], fate, sent, peer = ("kept", 1), "keeps", "output", rank + 1
        else:
            kept[rank][micro], fate, sent, peer = ("none", 0), "frees", "input's gradient", rank - 1
        text = f"ran micro-batch {micro} {kind}, and {fate} its activations"
        if peer in ranks:
            text += f". The {sent} goes to rank {peer}"
        bar = Bar(f"{kind[0].upper()}{micro}", start, end)
        steps.append(Step(rank, text, list(kept[rank]), [bar]))
    key = "F2 and B2: micro-batch 2 forward and backward. The gaps are the bubble."
    holds = "Each stage's activations, by micro-batch"
    return Run(schedule, holds, _numbers(count), key, before, steps)


@functools.cache
def _pipeline_lesson() -> dict[str, Any]:
    return run_lesson("pipeline_parallel", "replays =")[0]


def _mark(text: str) -> None:
    with span(f"@{text}"):
        pass


def _events(timeline: Timeline, rank: int, during: str) -> list[Event]:
    """Return a rank's collectives and our marks in their order, without the lesson's spans."""
    marks = [
        Event(rank, event.name[1:], (), 0, event.start, event.end)
        for event in timeline.spans(rank=rank, during=during)
        if event.name.startswith("@")
    ]
    return sorted(marks + timeline.collectives(rank=rank, during=during), key=lambda e: e.start)


def _ranks(timeline: Timeline) -> list[int]:
    return sorted({event.rank for event in timeline.collectives()})


def _numbers(count: int) -> list[str]:
    return [str(number) for number in range(count)]


def _unit(name: str) -> str:
    return "the root" if name == "root" else f"block {name}"


RUNS: dict[str, Callable[[], Run]] = {
    "ring": ring,
    "ddp": ddp,
    "fsdp": fsdp,
    "gpipe": functools.partial(pipeline, "GPipe"),
    "1f1b": functools.partial(pipeline, "1F1B"),
}
