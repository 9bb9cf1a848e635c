"""What to say of a job that is watched from inside, on each occasion for saying something."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Literal

from everyrank._base.phrases import name_ranks
from everyrank._hangs.analysis import States, absentees, find_fault
from everyrank._hangs.causes import likely_cause
from everyrank._hangs.outlook import uses_accelerator
from everyrank._hangs.wording import Finding, explain_fault, fill, positions, who_waits
from everyrank._trace.slowness import summarize
from everyrank._trace.time_use import TimeUse

Occasion = Literal["fault", "stall", "loss", "end"]
"""A fault that is certain; a wait that may yet end; a rank that has failed; a job that is over."""


def describe(
    occasion: Occasion,
    states: States,
    world_size: int,
    time_uses: Mapping[int, TimeUse],
    hosts: Mapping[int, str],
    strict: bool = False,
) -> Finding:
    if occasion == "end" or any(state.interrupted for state in states.values()):
        return Finding(summarize(time_uses, world_size))
    silent = [rank for rank in range(world_size) if rank not in states]
    where = [f"    rank {rank}: {hosts[rank]}" for rank in silent if rank in hosts]
    missing = "\n".join(["The ranks that gave no answer were at:", *where]) if where else ""
    if occasion == "stall":
        found = _stall(states, world_size)
    elif occasion == "fault" and (fault := find_fault(states, strict)):
        found = explain_fault(fault, states, world_size, strict or not uses_accelerator(states))
    else:
        found = _loss(states, world_size, silent)
    return found._replace(text="\n\n".join(filter(None, [found.text, missing])))


def _stall(states: States, world_size: int) -> Finding:
    waiting = [rank for rank, state in states.items() if state.waits and not state.returned]
    seconds = max((states[rank].stalled_for for rank in waiting or states), default=0)
    absent = absentees(states)
    awaited = set().union(*{absent(states[rank].waits[0], rank) for rank in waiting})
    rows = who_waits(states, waiting)
    paragraphs = [
        f"No progress for {seconds:.0f} s. That may only be slowness, so the job goes on.",
        positions(states, range(world_size)),
        "\n".join(["Who waits for whom:", *rows]) if rows else "",
    ]
    # A live thread, or a host behind its device, might still make the missing call.
    frozen = {
        rank: dataclasses.replace(state, blocked_for=math.inf if state.waits else 0, queued=False)
        for rank, state in states.items()
    }
    fault = find_fault(frozen)
    if fault and fault.kind in ("cycle", "dropped"):
        cause = likely_cause(fault, frozen).text
        paragraphs.append(fill(f"If it stays so, the likely cause is: {cause}"))
    return Finding("\n\n".join(filter(None, paragraphs)), tuple(sorted(awaited - set(waiting))))


def _loss(states: States, world_size: int, silent: list[int]) -> Finding:
    raised = sorted(rank for rank, state in states.items() if state.raised)
    if not (raised or silent):
        as_it_was = {
            rank: dataclasses.replace(state, returned=False) if state.waits else state
            for rank, state in states.items()
        }
        if fault := find_fault(as_it_was, strict=False):
            return explain_fault(fault, as_it_was, world_size)
    if raised:
        headline = f"The job failed first on {name_ranks(raised)}."
    elif silent:
        headline = f"A connection was lost, and {name_ranks(silent)} can't be reached: look there "
        headline += "for a crash, or a kill for lack of memory."
    else:
        headline = "A connection was lost, though no rank had failed. Look at the network."
    text = f"{fill(headline)}\n\n{positions(states, range(world_size))}"
    return Finding(text, tuple(raised or silent))
