"""Where ranks make different calls: find which left the common sequence, and what let it.

The evidence is each side's call, the guards on its whole stack of the reader's frames, and the
calls that the other side has made before. A guard that both sides are behind explains nothing. A
call that the other side has never made is an extra one, and a call that it used to make is missing.
In a loop's first steps there are few calls to go by, so the order of the lines counts too.
"""

import itertools
from typing import NamedTuple

from everyrank._base.phrases import by_value, name_ranks
from everyrank._hangs.analysis import Fault, States, calls_at, core
from everyrank._torch import source
from everyrank._trace.records import Guard, Op

_LOOPS = ("loop", "fixed loop")
_TOGETHER = "Let all ranks take such a decision together, for instance by all-reducing a flag."
_ALONE = (
    "DDP's forward pass broadcasts buffers such as BatchNorm's, and once the order of its buckets. "
    "To evaluate on one rank, call ddp.module."
)
DUMMY_INPUT = (
    "A rank that has nothing for a module, such as no image for a vision tower, can run it on a "
    "dummy input, and add the output times zero to its result."
)
# What to do about a call that some ranks make alone, by the part of PyTorch that made it.
ADVICE = {
    source.DDP_BUFFERS: _ALONE,
    source.DDP_FORWARD: _ALONE,
    source.DDP_CONSTRUCTOR: "Every rank must wrap the same model in DDP.",
    source.DDP_BACKWARD: f"DDP all-reduces in each backward pass. {_TOGETHER}",
    source.STATE_DICT: "So only some ranks asked for a full state dict. Its shards are gathered "
    "from all ranks, so all must ask. Then let one save it.",
    source.DTENSOR: "Some uses of a sharded tensor communicate, as full_tensor() does. Make them "
    "on every rank, then use the result on one.",
    source.FSDP: "So the ranks made different passes through an FSDP model. Each pass gathers "
    f"parameters from all ranks, so all must run the same modules equally often. {DUMMY_INPUT}",
}


class Cause(NamedTuple):
    text: str
    culprits: tuple[int, ...] = ()
    """Empty unless the evidence says which ranks left the common sequence."""


class _Held(NamedTuple):
    """A guard, with the calls that led to its function."""

    callers: tuple[tuple[str, int], ...]
    file: str
    guard: Guard

    def __str__(self) -> str:
        return f"`{self.guard.text}` ({self.file}, line {self.guard.line})"


class _Side(NamedTuple):
    ranks: tuple[int, ...]
    op: Op | None
    """None if they have returned."""
    earlier: list[Op]

    def has_made(self, op: Op) -> bool:
        return _identity(op) in map(_identity, self.earlier)

    def is_on_course(self) -> bool:
        """Whether its call has followed the one before it on an earlier occasion too."""
        once = "broadcast", source.DDP_FORWARD  # The order of its buckets, in the second step.
        made = [_identity(op) for op in self.earlier if (op.name, _through(op)) != once]
        return bool(self.op and made and (made[-1], _identity(self.op)) in itertools.pairwise(made))

    def is_before(self, other: "_Side") -> bool:
        """Whether its call comes first in the source, reading on from the last call that it made.

        The first steps of a loop have no earlier occasion to go by.
        """
        last = _lines(self.earlier[-1]) if self.earlier else []
        own, theirs = _lines(self.op), _lines(other.op)
        return bool(own and theirs) and (own <= last, own) < (theirs <= last, theirs)


def of_divergence(fault: Fault, states: States) -> Cause | None:
    if len(sides := _sides(fault, states)) != 2:
        return None
    first, second = sides
    pairs = (first, second), (second, first)
    for one, other in pairs:
        unused = states[other.ranks[0]].without_gradient
        if unused and _through(one.op) == source.DDP_BACKWARD:
            return Cause(
                f"on {name_ranks(other.ranks)}, the backward pass gave no gradient to "
                f"{', '.join(unused[:5])}{' and others' * (len(unused) > 5)}, so DDP never began "
                "the all-reduce. If that is meant, pass find_unused_parameters=True to DDP.",
                other.ranks,
            )
    if fork := _fork(first.op, second.op):
        return Cause(
            f"{name_ranks(first.ranks)} and {name_ranks(second.ranks)} took different branches of "
            f"{fork}, and those make different calls, or the same ones in a different order. A "
            "group pairs its ranks' calls by their order alone, so all must follow one sequence."
        )
    for reading in (_extra, _skipped, _left_loop):
        if len(causes := [cause for pair in pairs if (cause := reading(*pair))]) == 1:
            return causes[0]
        if causes:
            return Cause(f"one of two things. Either {causes[0].text} Or {causes[1].text}")
    return None


def _extra(one: _Side, other: _Side) -> Cause | None:
    if one.op is None or other.has_made(one.op):
        return None
    passed = {held[1:] for op in other.earlier for held in _guards(op)}
    own = [h for h in _only_behind(one.op, other.op) if h.guard.kind in ("if", "else", "skip")]
    if not (conditions := [held for held in own if held[1:] not in passed]):
        return None
    if any(h.guard.text.startswith("except") and h.guard.kind == "skip" for h in conditions):
        return None  # It is the other side that raised.
    missed = _only_behind(other.op, one.op) if other.op and not one.has_made(other.op) else []
    if any(held.guard.kind == "caught" for held in missed) and other.is_before(one):
        return None  # This side raised, at the first attempt.
    advice = ADVICE.get(_through(one.op) or "") or (
        "A collective needs every rank of its group: make it on all, and keep only the use of its "
        "result in the branch."
    )
    text = f"{_line(one.op)} depends on {_listed(conditions)}, and only "
    text += f"{name_ranks(one.ranks)} reached it. {advice}"
    if other.op and one.has_made(other.op):
        loops = [held for held in _only_behind(other.op, one.op) if held.guard.kind == "loop"]
        if loops:
            text += f" If every rank meets that condition, then {loops[-1]} ended early there."
    return Cause(text, one.ranks)


def _skipped(one: _Side, other: _Side) -> Cause | None:
    """The other side is still in every loop of this side's call, and went past the call."""
    if one.op is None or other.op is None:
        return None
    if not one.is_on_course() and (other.is_on_course() or other.is_before(one)):
        return None
    own = _only_behind(one.op, other.op)
    if any(held.guard.kind in _LOOPS for held in own):
        return None
    if not (reasons := [held for held in own if held.guard.kind != "leave"]):
        return None
    what = "the backward pass" if _through(one.op) == source.DDP_BACKWARD else "the call"
    advice = "Skip it on all ranks or on none: let them decide together, by all-reducing a flag."
    if _through(one.op) == source.FSDP and one.op.name == "all_gather":
        advice += f" {DUMMY_INPUT}"
    return Cause(
        f"{name_ranks(other.ranks)} skipped {what} at {_line(one.op)}, through {_listed(reasons)}. "
        f"{advice}",
        other.ranks,
    )


def _left_loop(one: _Side, other: _Side) -> Cause | None:
    if one.op is None or not other.has_made(one.op):
        return None
    own = _only_behind(one.op, other.op)
    if not (loops := [held for held in own if held.guard.kind in _LOOPS]):
        return None
    inside = [held for held in own[own.index(loops[0]) :] if held not in loops]
    uneven = [held for held in loops if held.guard.kind == "loop"]
    who, through = name_ranks(other.ranks), _through(one.op)
    text = f"{who} made the call at {_line(one.op)} fewer times than {name_ranks(one.ranks)}."
    if inside:
        text += f" {'Perhaps' if uneven else 'So'} a rank returned early, left the loop or skipped "
        text += f"the call, through {_listed(inside)}. {_TOGETHER}"
    if uneven and through in (source.DDP_BACKWARD, source.DDP_BUFFERS):
        text += (
            f" {'Otherwise the' if inside else 'The'} ranks have different numbers of batches in "
            f"{_listed(uneven)}. Give them equally many, or wrap the loop in "
            "torch.distributed.algorithms.Join([ddp])."
        )
    elif uneven:
        text += f" {'Otherwise it' if inside else 'It'} returned early from {_listed(uneven)}. "
        text += ADVICE[through] if through == source.FSDP else "Give every rank as many turns."
    # A loop that is too short on one side is as much too long on the other.
    return Cause(text, () if uneven else other.ranks)


def _sides(fault: Fault, states: States) -> list[_Side]:
    """Group the ranks by their call at the point where their sequences part."""
    calls: dict[int, Op | None]
    if fault.kind == "cycle":
        calls = {rank: states[rank].waits[0] for rank in core(fault, states)}
    else:
        calls = dict(calls_at(states, fault.series, fault.position))
        calls |= {r: None for r in fault.series.ranks if r not in calls and _returned(states, r)}
        # An extra or a missing call goes unnoticed for as long as the tensors happen to be alike.
        for index in reversed(range(fault.position)):
            earlier = calls_at(states, fault.series, index)
            kinds = list({_identity(op): op for op in earlier.values()}.values())
            if len(kinds) != 2 or (_conditional(*kinds) and _conditional(*kinds[::-1])):
                break
            calls = dict(earlier)
    sides = []
    for ranks in by_value((rank, op and _identity(op)) for rank, op in calls.items()).values():
        op, history = calls[ranks[0]], states[ranks[0]].history or []
        earlier_ops = [each for each in history if op is None or each.order < op.order]
        sides.append(_Side(tuple(sorted(ranks)), op, earlier_ops))
    return sorted(sides, key=lambda side: side.ranks)


def _returned(states: States, rank: int) -> bool:
    return rank in states and states[rank].returned


def _identity(op: Op) -> tuple[tuple[tuple[str, int], ...], str, str | None]:
    stack = op.site.stack if op.site else ()
    return tuple((frame.file, frame.line) for frame in stack), op.name, _through(op)


def _lines(op: Op | None) -> list[int]:
    return [frame.line for frame in op.site.stack] if op and op.site else []


def _through(op: Op | None) -> str | None:
    return op.site.through if op and op.site else None


def _guards(op: Op | None) -> list[_Held]:
    if op is None or op.site is None:
        return []
    places = _identity(op)[0]
    return [
        _Held(places[:depth], frame.file, guard)
        for depth, frame in enumerate(op.site.stack)
        for guard in frame.guards
    ]


def _only_behind(op: Op, other: Op | None) -> list[_Held]:
    theirs = _guards(other)
    # A condition in a helper that both sides call is no difference, wherever they call it from.
    both = {held[1:] for held in theirs if held.guard.kind not in _LOOPS}
    return [held for held in _guards(op) if held not in theirs and held[1:] not in both]


def _conditional(op: Op, other: Op) -> bool:
    return any(held.guard.kind in ("if", "else") for held in _only_behind(op, other))


def _fork(one: Op | None, other: Op | None) -> _Held | None:
    """Return the ``if`` that has one call in each of its branches."""
    if one is None or other is None or _identity(one) == _identity(other):
        return None
    for held in _guards(one):
        opposite = {"if": "else", "else": "if", "either": "either"}.get(held.guard.kind)
        if opposite and held._replace(guard=held.guard._replace(kind=opposite)) in _guards(other):
            return held
    return None


def _line(op: Op) -> str:
    return f"line {op.site.line}" if op.site else "a call"


def _listed(guards: list[_Held]) -> str:
    """The evidence doesn't choose among several. The innermost comes first."""
    return " or ".join(dict.fromkeys(map(str, reversed(guards))))
