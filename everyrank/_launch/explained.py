"""The explainer of a ``launch`` in another launcher's job, where no caller supervises the ranks.

A fault must end only the launch, so each rank wakes itself, and raises as it would on fresh ranks.
"""

import contextlib
import os
from collections.abc import Iterable

import torch.distributed as dist

from everyrank._base.channel import StoreChannel, wait_until
from everyrank._guard import ending
from everyrank._guard.inside import Watcher
from everyrank._guard.link import own_connection
from everyrank._guard.outside import deadlock_error
from everyrank._guard.packing import gather_states
from everyrank._guard.settings import Settings
from everyrank._hangs import Finding, explain_fault, find_fault
from everyrank._trace import hooks
from everyrank._trace.call_log import CallLog

_WAKING_SECONDS = 5.0


def watch(call_log: CallLog, channel: StoreChannel) -> Watcher:
    return Watcher(lambda: own_connection(channel.store), call_log, Settings(), _wake)


def judge_the_end(channel: StoreChannel, world_size: int) -> None:
    """Every rank has returned. See whether one of them made a call that was never matched."""
    states = gather_states(channel, range(world_size))
    returned = {rank: state for rank, state in states.items() if state.returned}
    if fault := find_fault(returned):
        channel.settle("verdict", explain_fault(fault, returned, world_size))


def close_connections(groups: Iterable[dist.ProcessGroup]) -> None:
    """Wake whoever waits in these groups, on this rank or for it."""
    for group in groups:
        with contextlib.suppress(RuntimeError, ValueError):  # It may have been destroyed.
            if dist.get_backend(group) == dist.Backend.GLOO:
                ending.close_connections(group)
            group.abort()  # An orderly shutdown may wait for those same peers.


def _wake(watcher: Watcher, verdict: Finding) -> None:
    log = watcher.call_log
    if watcher.responder.has_left:
        return
    if hooks.call_log is log:
        hooks.call_log = None
    log.release(deadlock_error(verdict))
    close_connections(hooks.groups())
    if not wait_until(lambda: not log.waiting, _WAKING_SECONDS):
        # Nothing interrupts new_group, which waits in the store.
        hooks.say(f"{verdict.text}\n\nRank {log.rank} can't be woken, so its process ends here.")
        os._exit(1)
