"""Turn a rehearsal's bytes and arithmetic into seconds. Nothing here is measured."""

from everyrank._tools.plan.request import GB, Request
from everyrank._tools.plan.results import Collective, Rehearsal

HOP_SECONDS = 2e-6


def sent_bytes(rehearsal: Rehearsal) -> int:
    return sum(count * _sent(call) for call, count in rehearsal.collectives.items())


def step_seconds(rehearsal: Rehearsal, request: Request) -> float:
    """Traffic in weights and gradients hides behind arithmetic. The rest is waited for."""
    shape, hidden, exposed = rehearsal.shape, 0.0, 0.0
    for call, count in rehearsal.collectives.items():
        in_a_layer = shape.tensor > 1 and call.group == tuple(range(shape.tensor))
        if in_a_layer or call.name == "broadcast":
            exposed += count * _seconds(call, request)
        else:
            hidden += count * _seconds(call, request)
    return max(rehearsal.flops / (request.tflops * 1e12), hidden) + exposed


def _laps(call: Collective) -> int:
    return 2 if call.name == "all_reduce" else 1


def _sent(call: Collective) -> int:
    return _laps(call) * call.bytes * (len(call.group) - 1) // len(call.group)


def _seconds(call: Collective, request: Request) -> float:
    within, between = request.links
    local = sum(rank < request.per_machine for rank in call.group)
    # Each of a machine's members has a link to other machines, and the backend uses them all.
    speed = (
        within
        if local == len(call.group)
        else between
        if local == 1
        else min(within, local * between)
    )
    return _laps(call) * (len(call.group) - 1) * HOP_SECONDS + _sent(call) / (speed * GB)
