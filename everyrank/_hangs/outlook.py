"""Decide whether a fault in somebody's own job is a reason to end it."""

import dataclasses
import math
from typing import Literal, NamedTuple

from everyrank._base.phrases import name_ranks
from everyrank._hangs.analysis import Fault, States, calls_at, find_cycle
from everyrank._trace.records import Op

# Every rank both sends and receives in these, so Gloo aborts or hangs if their sizes differ.
_SYMMETRIC = ("all_reduce", "all_gather", "reduce_scatter", "reduce")


class Reprieve(NamedTuple):
    """Why the job goes on."""

    kind: Literal["may finish", "timeout", "accelerator", "at work"]
    text: str


def find_reprieve(fault: Fault, states: States, world_size: int) -> Reprieve | None:
    """Return None if no rank can do anything more before PyTorch's default timeout."""
    on_device = uses_accelerator(states)
    if fault.kind == "mismatch":
        calls = list(calls_at(states, fault.series, fault.position).values())
        if not on_device and _may_finish(calls):
            text = "Gloo may let such calls through, with wrong results, so the job goes on."
            return Reprieve("may finish", text)
    live = {rank: state for rank, state in states.items() if not state.returned}
    if limits := {rank: state.timeout for rank, state in live.items() if state.timeout}:
        rank = min(limits, key=limits.__getitem__)
        text = f"The job goes on, since rank {rank} waits with a timeout of its own, of "
        return Reprieve("timeout", f"{text}{limits[rank]:g} s, and may expect it to expire.")
    if on_device:
        text = (
            "On an accelerator the job is not ended for this. If it is stuck, the backend's "
            "timeout ends it, which on NCCL takes 10 minutes by default."
        )
        return Reprieve("accelerator", text)
    gone = {rank for rank, state in states.items() if state.ending in ("process", "connection")}
    if busy := set(range(world_size)) - gone - _stuck(fault, states):
        text = f"The job goes on for as long as {name_ranks(busy)} may be at work, as on a save."
        return Reprieve("at work", text)
    return None


def uses_accelerator(states: States) -> bool:
    return any(op.on_device for state in states.values() for op in state.history or ())


def _may_finish(calls: list[Op]) -> bool:
    """Gloo sees no dtype, reduction or layout, and puts a message in any buffer that has room."""
    if any(op.series.kind != "collective" for op in calls):
        return False
    seen = {(op.name, op.terms.root, op.bytes if op.name in _SYMMETRIC else 0) for op in calls}
    return len(seen) == 1


def _stuck(fault: Fault, states: States) -> set[int]:
    """Return the ranks that have nothing left to do but wait for each other."""
    # Calls that don't match never finish, as though their ranks had not made them.
    differing = {(fault.series, fault.position)} if fault.kind == "mismatch" else set()
    frozen = {
        rank: dataclasses.replace(
            state,
            blocked_for=math.inf if state.waits and not (state.at_work or state.returned) else 0,
            held=state.held | differing,
        )
        for rank, state in states.items()
    }
    return set(cycle.stuck) if (cycle := find_cycle(frozen)) else set()
