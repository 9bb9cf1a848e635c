"""Put what the dumps show on one screen."""

import re
import textwrap

from everyrank._base.phrases import by_value, name_ranks
from everyrank._tools.explain.files import Dump, Entry
from everyrank._tools.explain.waits import Findings

_MOST_ROWS = 8
_NEXT = {
    "absent": "A rank that never began the call was doing something else: look at its stack, its "
    "input, and any condition around the call.",
    "behind": "A rank that is stuck in a call which its peers have finished points to its device "
    "or its link: read that machine's logs.",
    "differs": "Every rank of a group must make the same calls in the same order, on like tensors.",
    "silent": "A rank with no dump has probably died or frozen: read its own output.",
}


def explain(found: Findings, dumps: dict[int, Dump], unreadable: set[int]) -> str:
    parts = [_fill(_headline(found))]
    if found.culprits:
        faults = ((rank, _fault(found, rank)) for rank in found.culprits)
        parts.append(_rows([f"{name_ranks(r)}: {text}" for text, r in by_value(faults).items()]))
    waiting = {
        r: found.waits_for.get(r, frozenset()) for r in found.heads if r not in found.culprits
    }
    further = {r for r in waiting if found.culprits and waiting[r].isdisjoint(found.culprits)}
    alike = by_value((r, (waiting[r], _call(found.heads[r]))) for r in waiting if r not in further)
    rows = [
        f"{name_ranks(ranks)}: {f'for {name_ranks(peers)}, ' if peers else ''}in {call}"
        for (peers, call), ranks in alike.items()
    ]
    rows += [f"{name_ranks(further)}: for other waiting ranks"] if further else []
    if rows:
        parts.append(f"Waiting:\n{_rows(rows)}")
    notes = [_NEXT[fault] for fault in dict.fromkeys(found.culprits.values())]
    if missing := set(found.ranks) - dumps.keys() - unreadable:
        notes.append(f"There is no dump of {name_ranks(missing)}.")
    if unreadable:
        notes.append(f"The dump of {name_ranks(unreadable)} is cut short or damaged.")
    return "\n\n".join([*parts, *map(_fill, notes)])


def _headline(found: Findings) -> str:
    size = len(found.ranks)
    if found.culprits:
        return f"At fault, of {size} ranks: {name_ranks(found.culprits)}."
    if found.disagree:
        return f"The calls of {name_ranks(found.disagree)} differ, and neither side is the larger."
    if not found.heads:
        return "No rank that left a dump has an unfinished operation."
    if any(found.waits_for.values()):
        return "The ranks wait for each other, and the dumps single out none of them."
    return "All ranks of a call have begun it. Either it was still running, or the network failed."


def _fault(found: Findings, rank: int) -> str:
    if (fault := found.culprits[rank]) == "behind":
        return f"stuck in {_call(found.heads[rank])}, which the others have finished"
    if fault == "differs":
        return f"called {_call(found.heads[rank])}, unlike the others"
    return "never began the call that others wait in" if fault == "absent" else "left no dump"


def _call(entry: Entry) -> str:
    name = entry.profiling_name.partition(":")[2].strip("_") or entry.profiling_name
    if entry.is_p2p:
        return f"a {name.partition(' ')[0]}{_line(entry)}"
    group, description = entry.process_group
    where = "the default group" if group == "0" else f"group {group}"
    where += f" ({description})" if group != "0" and description not in ("", "undefined") else ""
    tensors = [f"{d}{s}" for d, s in zip(entry.input_dtypes, entry.input_sizes, strict=False)]
    of = f" of {tensors[0]}" if tensors and "all_to_all" not in name else ""
    return f"{name}{of}, number {entry.collective_seq_id} on {where}{_line(entry)}"


def _line(entry: Entry) -> str:
    for frame in entry.frames:
        *folders, file = re.split(r"[/\\]", frame.filename)
        if {"site-packages", "dist-packages", "torch"}.isdisjoint(folders):
            return f", at {file}, line {frame.line}"
    return ""


def _rows(rows: list[str]) -> str:
    more = [f"and {len(rows) - _MOST_ROWS} more"] * (len(rows) > _MOST_ROWS)
    return "\n".join(_fill(row, "    ") for row in [*rows[:_MOST_ROWS], *more])


def _fill(text: str, indent: str = "") -> str:
    return textwrap.fill(text, 100, initial_indent=indent, subsequent_indent=indent + indent[:2])
