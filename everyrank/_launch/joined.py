"""``launch`` in a job that torchrun, srun or mpirun started: start nothing, and take part.

The same file must mean the same here as on fresh ranks. So every rank runs a copy of rank 0's
call, in a group of its own, and all return the same results or raise the same error.
"""

import contextlib
import gc
import io
import math
import os
import pickle
import sys
import traceback
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# Its functions' default arguments are whichever group exists when it is imported, as DDP does
# lazily. Later launches would be given that destroyed group.
import torch.distributed.nn

from everyrank import accelerator
from everyrank._launch.failures import CAUSE_SECONDS, Failure, describe_exception
from everyrank._launch.randomness import own_random_state
from everyrank._launch.shipping import Call, load_peers_call, load_result, save_call, save_result
from everyrank._watch import hooks
from everyrank._watch.channel import StoreChannel, wait_until
from everyrank._watch.ledger import Ledger
from everyrank._watch.timeline import add_events, is_recording, take_events
from everyrank.accelerator import Place, decide, fresh_store, join_group, say_once

_UNUSED_TAG = 2**31 - 1
_SIZE_FLAGS = {"torchrun": "--nproc-per-node", "srun": "--ntasks", "mpirun": "-n"}


def launch_joined(
    place: Place,
    call: Call,
    world_size: int,
    device: str | torch.device | None,
    timeout: timedelta | None,
) -> list[Any]:
    if world_size > place.world_size:
        raise ValueError(
            f"launch was asked for {world_size} ranks, but this job has {place.world_size}. Run "
            f"`{place.launcher} {_SIZE_FLAGS[place.launcher]} {world_size} {sys.argv[0]}`, "
            f"or pass world_size={place.world_size}."
        )
    if dist.is_initialized():
        return _in_readers_group(call, world_size, device)

    part = place._replace(world_size=world_size, local_size=min(place.local_size, world_size))
    setup = decide(part, device)
    environ = setup.environ
    if accelerator.shares_devices():
        # NCCL reads its variables once, and a later launch on more ranks may need them.
        with contextlib.suppress(RuntimeError, ValueError):
            environ = decide(place, device).environ | environ
    if place.rank == 0 and setup.note:
        say_once(setup.note)
    if place.rank == 0 and world_size < place.world_size:
        say_once(f"This launch uses {world_size} of the job's {place.world_size} ranks.")
    before, work, after, reports = (fresh_store(place) for _ in range(4))
    # Calls and results travel on the CPU, where they take no accelerator's memory.
    channel, courier = StoreChannel(reports), decide(place, "cpu")
    try:
        join_group(place, courier, before)
        sent = _rank_0s(call)
        _leave_together()
        result, error = b"", None
        if place.rank < world_size:
            try:
                with _as_whole_job(environ, work):
                    accelerator.check_same_device(part, setup, work)
                    join_group(part, setup, fresh_store(part), timeout)
                    result = _run(sent)
            except (Exception, SystemExit) as raised:
                error = raised
        # No rank may close its connections while a peer still reads from them.
        _agree_on_outcome(channel, place, world_size, error, timeout)
        _leave()
        join_group(place, courier, after)
        results = _share(result, world_size)
        _leave_together()
        return results
    finally:
        _leave()


@contextlib.contextmanager
def _as_whole_job(environ: dict[str, str], store: dist.Store) -> Iterator[None]:
    """Make a launch look like the whole job, to the environment and to ``init_distributed``."""
    outer, before = accelerator.stores, {key: os.environ.get(key) for key in environ}
    accelerator.stores = accelerator.parts_of(store)
    os.environ.update(environ)
    try:
        yield
    finally:
        accelerator.stores = outer
        for key, value in before.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value


def _agree_on_outcome(
    channel: StoreChannel,
    place: Place,
    world_size: int,
    error: BaseException | None,
    timeout: timedelta | None,
) -> None:
    """Return once every rank has finished. Raise as soon as one has failed, or waited too long."""
    ranks, seconds = range(place.world_size), timeout.total_seconds() if timeout else math.inf
    if error is not None:
        failure = describe_exception(place.rank, error)
        if failure.consequence:
            wait_until(lambda: channel.has("outcome"), CAUSE_SECONDS)
        channel.settle("outcome", [failure])
        _hang_up(error)
    else:
        channel.post(f"{place.rank}.done")
        if channel.has_all("done", ranks):
            channel.settle("outcome", None)
        if not wait_until(lambda: channel.has("outcome"), seconds):
            channel.settle("outcome", [])  # Nobody failed, and yet the job has.
    if (failures := channel.read("outcome", list[Failure])) is None:
        return
    channel.leave(place.rank, ranks, CAUSE_SECONDS)
    if not failures:
        raise TimeoutError(f"The job did not finish within its timeout of {seconds:g} s.")
    raise failures[0].as_error(world_size) from (error if failures[0].rank == place.rank else None)


def _in_readers_group(call: Call, world_size: int, device: str | torch.device | None) -> list[Any]:
    if world_size != (size := dist.get_world_size()):
        raise ValueError(
            f"launch was asked for {world_size} ranks, but this process is already in a group of "
            f"{size}. Pass world_size={size}, or call torch.distributed.destroy_process_group() "
            "first."
        )
    accelerator.init_distributed(device)  # Refuses another device than the group's.
    rank, sent = dist.get_rank(), _rank_0s(call)
    try:
        result = _run(sent)
    except (Exception, SystemExit) as error:
        raise describe_exception(rank, error).as_error(size) from error
    return _share(result, world_size)


def _rank_0s(call: Call) -> bytes:
    """Processes that ran the same lines still differ: in unseeded weights, in temporary paths."""
    box: list[Any] = [None]
    if dist.get_rank() == 0:
        buffer = io.BytesIO()
        try:
            save_call(call, buffer, to_peers=True)
            box = [buffer.getvalue()]
        except pickle.PicklingError as error:
            box = [str(error)]
    dist.broadcast_object_list(box, src=0)
    if isinstance(box[0], str):
        dist.barrier()
        raise pickle.PicklingError(box[0])
    return bytes(box[0])


def _run(sent: bytes) -> bytes:
    call, buffer = load_peers_call(io.BytesIO(sent)), io.BytesIO()
    ledger = Ledger(dist.get_rank(), dist.get_world_size())
    with own_random_state(), contextlib.ExitStack() as stack:
        if is_recording():
            ledger.recorded = []
            hooks.install(ledger)
            stack.callback(hooks.remove)
        result = call.fn(*call.args)
    save_result((result, take_events(ledger)), buffer, ())
    return buffer.getvalue()


def _share(result: bytes, world_size: int) -> list[Any]:
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, result)
    loaded = [load_result(io.BytesIO(data), ()) for data in results[:world_size]]
    add_events([event for _, events in loaded for event in events])
    return [result for result, _ in loaded]


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _leave_together() -> None:
    dist.barrier()
    _leave()


def _hang_up(error: BaseException) -> None:
    """Close a failed rank's connections, so that peers that wait for it in a collective wake."""
    if dist.group.WORLD is not None:
        if dist.get_backend() == dist.Backend.GLOO:
            # Gloo ignores abort(), but closes all of a group's connections when a wait times out.
            for peer in set(range(dist.get_world_size())) - {dist.get_rank()}:
                with contextlib.suppress(RuntimeError):
                    if work := dist.irecv(torch.empty(1), peer, tag=_UNUSED_TAG):
                        work.wait(timedelta(milliseconds=1))
        dist.group.WORLD.abort()  # An orderly shutdown may wait for those same peers.
    _leave()
    # A subgroup's connections last as long as anything refers to it, as a DDP model does.
    traceback.clear_frames(error.__traceback__)
    gc.collect()
