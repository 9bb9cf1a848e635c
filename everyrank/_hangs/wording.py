"""Say where each rank is, and where the ranks first disagree."""

import functools
import itertools
import textwrap
from collections.abc import Collection, Iterable
from typing import NamedTuple

from everyrank._base.phrases import by_value, name_ranks
from everyrank._hangs.analysis import Fault, States, absentees, calls_at, core
from everyrank._hangs.causes import likely_cause
from everyrank._torch import source
from everyrank._trace.records import ANY_RANK, Op, Series, Site, State

_WIDTH = 88
_ROOT_WORDS = {"broadcast": "from", "scatter": "from", "gather": "to", "reduce": "to"}
_MOST_ROWS = 8


class Finding(NamedTuple):
    text: str
    culprits: tuple[int, ...] = ()


def explain_fault(fault: Fault, states: States, world_size: int, sure: bool = True) -> Finding:
    if fault.kind == "mismatch":
        headline = "The ranks' calls don't match."
    elif fault.kind == "dropped":
        headline = "A message may never arrive."
    elif fault.kind == "abandoned" and any(state.ending for state in states.values()):
        headline = "A rank has left, while others wait for it."
    elif all(state.returned for state in states.values()):
        headline = "Every rank has returned, but one call was never matched."
    elif not sure:
        headline = "A deadlock is suspected."
    else:
        headline = "The ranks can no longer make progress."
    cause = likely_cause(fault, states)
    paragraphs = [
        headline,
        positions(states, range(world_size)),
        _disagreement(fault, states) if fault.kind != "dropped" else "",
        _earlier_drift(fault, states),
        fill(f"Likely cause: {cause.text}"),
    ]
    return Finding("\n\n".join(filter(None, paragraphs)), cause.culprits)


def explain_timeout(seconds: float, states: States, world_size: int) -> str:
    return (
        f"The job did not finish within its timeout of {seconds:g} s.\n\n"
        f"{positions(states, range(world_size))}\n\n"
        "If it is only slow, raise the timeout or leave it out."
    )


def positions(states: States, among: Collection[int]) -> str:
    alike = by_value((rank, _position(states.get(rank))) for rank in among)
    if len(alike) > _MOST_ROWS:  # A mesh has many groups that do the same.
        alike = by_value((r, _position(states.get(r), False)) for r in among)
    rows = [
        (ranks, fill(f"{name_ranks(ranks).capitalize()} {many if ranks[1:] else one}", "  ") + at)
        for (one, many, at), ranks in alike.items()
    ]
    return "\n".join(_fewest(rows))


def _fewest(rows: list[tuple[list[int], str]]) -> list[str]:
    """Fit rows on a screen. Those of the fewest ranks say the most, and the largest is the rule."""
    if len(rows) <= _MOST_ROWS + 1:
        return [text for _, text in rows]
    rows = sorted(rows, key=lambda row: len(row[0]))
    others = sum(len(ranks) for ranks, _ in rows[_MOST_ROWS - 1 : -1])
    shown = [text for _, text in [*rows[: _MOST_ROWS - 1], rows[-1]]]
    return [*shown, f"({others} more ranks are left out.)"]


def _position(state: State | None, exact: bool = True) -> tuple[str, str, str]:
    """Return what a rank does, in the singular and the plural, and the lines to show."""
    if state and state.returned and not state.waits:
        if state.raised:
            return f"raised {state.raised}", f"raised {state.raised}", _line(state.at)
        if state.ending == "group":
            return "has destroyed its group:", "have destroyed their group:", _line(state.at)
        verb = "ended" if state.ending else "returned"
        return f"has {verb}.", f"have {verb}.", ""
    if state is None or state.history is None:
        why = "dead, stopped, still starting, or inside native code."
        return f"gave no answer: {why}", f"gave no answer: {why}", ""
    if not state.waits:
        return "is running:", "are running:", _line(state.at)
    op = state.refused or state.waits[0]
    what = f"in {_call(op)}{_group(op)}:" if exact else f"in {op.name}:"
    lines = _line(op.site)
    for frame in reversed(op.site.stack[-4:-1] if op.site else ()):
        if any(guard.kind in ("if", "else") for guard in frame.guards):
            lines += _line(Site(frame.file, frame.line, text=frame.text), "called from ")
    if state.at and op.site and state.at[:2] != op.site[:2]:
        lines += _line(state.at, "now at ")
    if state.ending == "connection":
        return f"lost its connection {what}", f"lost their connection {what}", lines
    if state.queued and not state.refused:
        what = what.removesuffix(":").removesuffix(",") + ", queued on the device:"
    return f"waits {what}", f"wait {what}", lines


def who_waits(states: States, ranks: Iterable[int]) -> list[str]:
    absent = absentees(states)
    alike = by_value(
        (rank, (op.series, op.index, absent(op, rank)))
        for rank in ranks
        for op in states[rank].waits[:1]
    )
    rows = [
        (waiting, _row(f"{name_ranks(waiting)} wait{'s' * (len(waiting) == 1)} {_for(*key)}"))
        for key, waiting in alike.items()
        if key[2]
    ]
    return _fewest(rows)


def _for(series: Series, index: int, missing: tuple[int, ...]) -> str:
    return f"for {name_ranks(missing)}, in {_numbered(series, index)}"


def _disagreement(fault: Fault, states: States) -> str:
    if fault.kind == "cycle":
        first = core(fault, states)
        later = [_row("the other ranks got further before they had to wait")] * (
            len(first) < len(fault.stuck)
        )
        return "\n".join(["First disagreement:", *who_waits(states, first), *later])
    calls = calls_at(states, fault.series, fault.position)
    rows = []
    for rank in sorted(fault.series.ranks):
        if op := calls.get(rank):
            place = f", at {_place(op.site)}" if op.site else ""
            rows.append((rank, f"{_call(op, short=True)}{_uneven(rank, calls)}{place}"))
        elif rank in states and states[rank].counts.get(fault.series, 0) > fault.position:
            rows.append((rank, "made it, too long ago to say where"))
        elif rank in states and states[rank].returned:
            verb = "left" if states[rank].ending else "returned"
            rows.append((rank, f"{verb} without making it"))
        else:
            rows.append((rank, "not there yet"))
    lines = _fewest([(r, _row(f"{name_ranks(r)}: {text}")) for text, r in by_value(rows).items()])
    return "\n".join([f"First disagreement, in {_numbered(fault.series, fault.position)}:", *lines])


def _earlier_drift(fault: Fault, states: States) -> str:
    """A skipped call can pair the next ones wrongly for a while, if their tensors are alike."""
    drift = ""
    for index in reversed(range(fault.position if fault.series.kind == "collective" else 0)):
        calls = calls_at(states, fault.series, index)
        places = by_value((rank, _place(op.site)) for rank, op in calls.items() if op.site)
        if len(places) < 2:
            break
        where = " and ".join(f"{place} on {name_ranks(ranks)}" for place, ranks in places.items())
        drift = f"It may have begun earlier: collective {index + 1} paired {where}."
    return fill(drift)


def _call(op: Op, short: bool = False) -> str:
    site, terms = op.site or Site("", 0), op.terms
    if op.name == "new_group":
        text = f"new_group({list(op.group_ranks)})"
    elif site.function and "object" in site.function and not site.through:
        text = site.function  # The tensors are the function's own business.
    elif op.name == "all_to_all":
        text = f"all_to_all of {terms.tensors[0][0]}"
    else:
        text = op.name + (f" ({terms.reduction})" if terms.reduction not in (None, "SUM") else "")
        runs = [(len(list(run)), tensor) for tensor, run in itertools.groupby(terms.tensors)]
        shapes = [f"{f'{n} x ' * (n > 1)}{dtype}{list(shape)}" for n, (dtype, shape) in runs]
        text += f" of {', '.join(shapes[:4])}{', ...' * (len(shapes) > 4)}" if shapes else ""
    if terms.subject and site.through != source.FSDP:
        text += f" ({terms.subject})"
    elif terms.subject and op.name == "all_gather":
        text += f" for {terms.subject}"
    elif terms.subject:
        text += f" with no gradient for {textwrap.shorten(terms.subject, 120, placeholder=' ...')}"
    if terms.root is not None:
        text += f" {_ROOT_WORDS[op.name]} rank {terms.root}"
    if op.peer is not None:
        peer = "any rank" if op.peer == ANY_RANK else f"rank {op.peer}"
        text += f" {'to' if op.name == 'send' else 'from'} {peer}"
        text += f" with tag {op.series.tag}" if op.series.tag else ""
    text += " in another thread" * op.in_thread
    return f"{text}, issued by {site.through}," if site.through and not short else text


def _uneven(rank: int, calls: dict[int, Op]) -> str:
    """Name the shares of an all-to-all on which this rank and a peer differ."""
    return "".join(
        f", sending {count} elements to rank {to}"
        if sender == rank
        else f", expecting {count} elements from rank {sender}"
        for (sender, to), count in calls[rank].shares
        if (peer := calls.get(to if sender == rank else sender))
        and dict(peer.shares).get((sender, to), count) != count
    )


def _group(op: Op) -> str:
    if op.name == "new_group":
        return ""
    return f" on {_group_name(op.series.group, op.group_ranks)}"


@functools.lru_cache(4096)
def _group_name(name: str, ranks: tuple[int, ...]) -> str:
    number = f"group {name}" if name.isdecimal() else "a group"
    return "the default group" if name == "0" else f"{number} ({name_ranks(ranks)})"


def _numbered(series: Series, index: int) -> str:
    if series.kind == "new_group":
        return f"call {index + 1} of {'split_group' if series.group else 'new_group'}"
    if series.kind == "collective":
        return f"collective {index + 1} on {_group_name(series.group, series.ranks)}"
    sender, to = series.ranks
    tag = f" with tag {series.tag}" if series.tag else ""
    if sender == ANY_RANK:
        return f"a message to rank {to}{tag}"
    return f"message {index + 1} from rank {sender} to rank {to}{tag}"


def _place(site: Site) -> str:
    return f"{site.file}, line {site.line}"


def _line(site: Site | None, prefix: str = "") -> str:
    if site is None:
        return ""
    return f"\n    {prefix}{_place(site)}{f': {site.text}' if site.text else ''}"


def _row(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="    ", subsequent_indent="      ")


def fill(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)
