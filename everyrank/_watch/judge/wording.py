"""Say where each rank is, and where the ranks first disagree."""

import itertools
import textwrap
from collections.abc import Iterable

from everyrank._watch.judge.analysis import Fault, States, absent, calls_at
from everyrank._watch.judge.causes import likely_cause
from everyrank._watch.judge.phrases import by_value, name_ranks
from everyrank._watch.records import ANY_RANK, Op, Series, Site, State

_WIDTH = 88
_ROOT_WORDS = {"broadcast": "from", "scatter": "from", "gather": "to", "reduce": "to"}


def explain_fault(fault: Fault, states: States, world_size: int) -> str:
    if fault.kind == "mismatch":
        headline = "The ranks' calls don't match."
    elif fault.kind == "dropped":
        headline = "A message may never arrive."
    elif all(state.returned for state in states.values()):
        headline = "Every rank has returned, but one call was never matched."
    else:
        headline = "The ranks can no longer make progress."
    paragraphs = [
        headline,
        _positions(states, world_size),
        _disagreement(fault, states) if fault.kind != "dropped" else "",
        _earlier_drift(fault, states),
        _fill(f"Likely cause: {likely_cause(fault, states).text}"),
    ]
    return "\n\n".join(filter(None, paragraphs))


def explain_timeout(seconds: float, states: States, world_size: int) -> str:
    return (
        f"The job did not finish within its timeout of {seconds:g} s.\n\n"
        f"{_positions(states, world_size)}\n\n"
        "If it is only slow, raise the timeout or leave it out."
    )


def _positions(states: States, world_size: int) -> str:
    alike: dict[tuple[str, str, str], list[int]] = {}
    for rank in range(world_size):
        alike.setdefault(_position(states.get(rank)), []).append(rank)
    return "\n".join(
        _fill(f"{name_ranks(ranks).capitalize()} {one if len(ranks) == 1 else many}", "  ") + lines
        for (one, many, lines), ranks in alike.items()
    )


def _position(state: State | None) -> tuple[str, str, str]:
    """Return what a rank does, in the singular and the plural, and the lines to show."""
    if state and state.returned:
        return "has returned.", "have returned.", ""
    if state is None or state.history is None:
        why = "still starting, stopped, or inside native code."
        return f"gave no answer: {why}", f"gave no answer: {why}", ""
    if not state.waits:
        return "is running:", "are running:", _line(state.at)
    op = state.refused or state.waits[0]
    what = f"in {_call(op)}{_group(op)}:"
    lines = _line(op.site)
    for frame in reversed(op.site.stack[-4:-1] if op.site else ()):
        if any(guard.kind in ("if", "else") for guard in frame.guards):
            lines += _line(Site(frame.file, frame.line, text=frame.text), "called from ")
    if state.at and op.site and state.at[:2] != op.site[:2]:
        lines += _line(state.at, "now at ")
    return f"waits {what}", f"wait {what}", lines


def _disagreement(fault: Fault, states: States) -> str:
    if fault.kind == "cycle":
        lines = [
            f"{name_ranks(waiting)} wait{'s' * (len(waiting) == 1)} for {name_ranks(missing)}, "
            f"in {what}"
            for (what, missing), waiting in by_value(
                (rank, (_numbered(op.series, op.index), tuple(absent(states, op, rank))))
                for rank in fault.stuck
                for op in states[rank].waits[:1]
            ).items()
        ]
        return "\n".join(["First disagreement:", *map(_row, lines)])
    calls = calls_at(states, fault.series, fault.position)
    rows = []
    for rank in sorted(fault.series.ranks):
        if op := calls.get(rank):
            place = f", at {_place(op.site)}" if op.site else ""
            rows.append((rank, f"{_call(op, short=True)}{_uneven(rank, calls)}{place}"))
        elif rank in states and states[rank].counts.get(fault.series, 0) > fault.position:
            rows.append((rank, "made it, too long ago to say where"))
        elif rank in states and states[rank].returned:
            rows.append((rank, "returned without making it"))
        else:
            rows.append((rank, "not there yet"))
    lines = [_row(f"{name_ranks(ranks)}: {text}") for text, ranks in by_value(rows).items()]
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
    return _fill(drift)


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
    if terms.subject:
        text += f" for {terms.subject}"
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
        if source == rank
        else f", expecting {count} elements from rank {source}"
        for (source, to), count in calls[rank].shares
        if (peer := calls.get(to if source == rank else source))
        and dict(peer.shares).get((source, to), count) != count
    )


def _group(op: Op) -> str:
    if op.name == "new_group":
        return ""
    return f" on {_group_name(op.series.group, op.group_ranks)}"


def _group_name(name: str, ranks: Iterable[int]) -> str:
    number = f"group {name}" if name.isdecimal() else "a group"
    return "the default group" if name == "0" else f"{number} ({name_ranks(ranks)})"


def _numbered(series: Series, index: int) -> str:
    if series.kind == "new_group":
        return f"call {index + 1} of new_group"
    if series.kind == "collective":
        return f"collective {index + 1} on {_group_name(series.group, series.ranks)}"
    source, to = series.ranks
    tag = f" with tag {series.tag}" if series.tag else ""
    if source == ANY_RANK:
        return f"a message to rank {to}{tag}"
    return f"message {index + 1} from rank {source} to rank {to}{tag}"


def _place(site: Site) -> str:
    return f"{site.file}, line {site.line}"


def _line(site: Site | None, prefix: str = "") -> str:
    if site is None:
        return ""
    return f"\n    {prefix}{_place(site)}{f': {site.text}' if site.text else ''}"


def _row(text: str) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent="    ", subsequent_indent="      ")


def _fill(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent, break_on_hyphens=False)
