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
import uuid
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from everyrank import accelerator
from everyrank._base.channel import StoreChannel, wait_until
from everyrank._base.launchers import launcher
from everyrank._guard import settings
from everyrank._guard.outside import deadlock_error
from everyrank._hangs import Finding
from everyrank._launch import explained, patches
from everyrank._launch.devices import decide, say_once, shares_devices
from everyrank._launch.failures import CAUSE_SECONDS, Failure, describe_exception
from everyrank._launch.randomness import own_random_state
from everyrank._launch.shipping import Call, load_peers_call, load_result, save_call, save_result
from everyrank._trace import hooks
from everyrank._trace.call_log import CallLog
from everyrank._trace.recorder import Recorder
from everyrank._trace.sites import run_program
from everyrank._trace.timeline import add_recordings, is_recording
from everyrank.accelerator import Place, join_group, meet

_SIZE_FLAGS = {"torchrun": "--nproc-per-node", "srun": "--ntasks", "mpirun": "-n"}


def launch_joined(
    place: Place,
    call: Call,
    world_size: int,
    device: str | torch.device | None,
    timeout: timedelta | None,
    explain: bool,
) -> list[Any]:
    if world_size > place.world_size:
        raise ValueError(
            f"launch was asked for {world_size} ranks, but this job has {place.world_size}. Run "
            f"`{launcher()} {_SIZE_FLAGS[launcher()]} {world_size} {sys.argv[0]}`, "
            f"or pass world_size={place.world_size}."
        )
    if dist.is_initialized():
        return _in_readers_group(call, world_size, device, explain)

    part = place._replace(world_size=world_size, local_size=min(place.local_size, world_size))
    setup = decide(part, device)
    environ = setup.environ
    if shares_devices():
        # NCCL reads its variables once, and a later launch on more ranks may need them.
        with contextlib.suppress(RuntimeError, ValueError):
            environ = decide(place, device).environ | environ
    if place.rank == 0 and setup.note:
        say_once(setup.note)
    if place.rank == 0 and world_size < place.world_size:
        say_once(f"This launch uses {world_size} of the job's {place.world_size} ranks.")
    store = meet(place, "cpu")
    before, work, after, reports = (dist.PrefixStore(str(part), store) for part in range(4))
    # Calls and results travel on the CPU, where they take no accelerator's memory.
    channel, courier = StoreChannel(reports), torch.device("cpu")
    with contextlib.ExitStack() as stack:
        stack.enter_context(_variables({settings.VARIABLE: ""}))  # This has its own explainer.
        # Each new default group wraps the hook, to put one more "[rank0]: " before a traceback.
        stack.callback(setattr, sys, "excepthook", sys.excepthook)
        stack.callback(_leave)
        join_group(place, courier, before)
        sent, _ = _rank_0s(call)
        _leave_together()
        result, error = b"", None
        if place.rank < world_size:
            try:
                with _as_whole_job(environ, work):
                    join_group(part, setup.device, meet(part, setup.device.type), timeout)
                    result = _run(sent, channel if explain else None, stack)
            except (Exception, SystemExit) as raised:
                error = raised
        # No rank may close its connections while a peer still reads from them.
        _agree_on_outcome(channel, place.rank, place.world_size, world_size, error, timeout)
        _leave()
        join_group(place, courier, after)
        results = _share(result, world_size)
        _leave_together()
        return results


@contextlib.contextmanager
def _as_whole_job(environ: dict[str, str], store: dist.Store) -> Iterator[None]:
    """Make a launch look like the whole job, to the environment and to ``init_distributed``."""
    undo = patches.meet_at(store)
    try:
        with _variables(environ):
            yield
    finally:
        undo()


@contextlib.contextmanager
def _variables(environ: dict[str, str]) -> Iterator[None]:
    before = {key: os.environ.get(key) for key in environ}
    os.environ.update(environ)
    try:
        yield
    finally:
        for key, value in before.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value


def _agree_on_outcome(
    channel: StoreChannel,
    rank: int,
    processes: int,
    world_size: int,
    error: BaseException | None,
    timeout: timedelta | None,
) -> None:
    """Return once every rank has finished. Raise as soon as one has failed, or waited too long."""
    ranks, seconds = range(processes), timeout.total_seconds() if timeout else math.inf
    if error is not None:
        failure = describe_exception(rank, error)
        if failure.consequence:
            wait_until(lambda: channel.has("outcome") or channel.has("verdict"), CAUSE_SECONDS)
        channel.settle("outcome", [failure])
        _hang_up(error)
    else:
        channel.post(f"{rank}.done")
        if channel.has_all("done", ranks):
            explained.judge_the_end(channel, world_size)
            channel.settle("outcome", [] if channel.has("verdict") else None)
        if not wait_until(lambda: channel.has("outcome"), seconds):
            channel.settle("outcome", [])  # Nobody failed, and yet the job has.
    if (failures := channel.read("outcome", list[Failure])) is None:
        return
    verdict = channel.read("verdict", Finding)
    channel.leave(rank, ranks, CAUSE_SECONDS)
    if verdict:
        raise deadlock_error(verdict) from None
    if not failures:
        raise TimeoutError(f"The job did not finish within its timeout of {seconds:g} s.")
    raise failures[0].as_error(world_size) from (error if failures[0].rank == rank else None)


def _in_readers_group(
    call: Call, world_size: int, device: str | torch.device | None, explain: bool
) -> list[Any]:
    if world_size != (size := dist.get_world_size()):
        raise ValueError(
            f"launch was asked for {world_size} ranks, but this process is already in a group of "
            f"{size}. Pass world_size={size}, or call torch.distributed.destroy_process_group() "
            "first."
        )
    accelerator.init_distributed(device)  # Refuses another device than the group's.
    rank, (sent, name) = dist.get_rank(), _rank_0s(call)
    group: Any = dist.group.WORLD
    channel = StoreChannel(dist.PrefixStore(f"everyrank/{name}", group.get_group_store()))
    with contextlib.ExitStack() as stack:
        try:
            result = _run(sent, channel if explain else None, stack)
        except (Exception, SystemExit) as error:
            if verdict := channel.read("verdict", Finding):
                channel.settle("outcome", [])
                channel.leave(rank, range(size), CAUSE_SECONDS)
                raise deadlock_error(verdict) from None
            failure = describe_exception(rank, error)
            channel.settle("outcome", [failure])
            raise failure.as_error(size) from error
        _agree_on_outcome(channel, rank, size, size, None, None)
    return _share(result, world_size)


def _rank_0s(call: Call) -> tuple[bytes, str]:
    """Processes that ran the same lines still differ: in unseeded weights, in temporary paths.

    Return a name for this call too.
    """
    box: list[Any] = [None, uuid.uuid4().hex]
    if dist.get_rank() == 0:
        buffer = io.BytesIO()
        try:
            save_call(call, buffer, to_peers=True)
            box[0] = buffer.getvalue()
        except pickle.PicklingError as error:
            box[0] = str(error)
    dist.broadcast_object_list(box, src=0)
    if isinstance(box[0], str):
        dist.barrier()
        raise pickle.PicklingError(box[0])
    return bytes(box[0]), box[1]


def _run(sent: bytes, channel: StoreChannel | None, until: contextlib.ExitStack) -> bytes:
    """With a channel, the call is explained, and this rank answers questions ``until`` later."""
    call, buffer = load_peers_call(io.BytesIO(sent)), io.BytesIO()
    call_log, outer = CallLog(dist.get_rank(), dist.get_world_size()), hooks.call_log
    watcher = recorder = None
    with own_random_state(), contextlib.ExitStack() as stack:
        if channel:
            until.callback((watcher := explained.watch(call_log, channel)).close)
        if is_recording():
            stack.callback((recorder := Recorder(call_log)).stop)
        if watcher or recorder:
            hooks.install(call_log)
            stack.callback(lambda: hooks.install(outer) if outer else hooks.remove())
        result = run_program(call.fn, *call.args)
    if watcher:
        watcher.report_return()
    with call_log.lock:
        call_log.pending.clear()  # A handle keeps its group alive.
    save_result(result, buffer, ())
    return pickle.dumps((buffer.getvalue(), recorder and recorder.recording()))


def _share(result: bytes, world_size: int) -> list[Any]:
    results: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(results, result)
    loaded = [pickle.loads(data) for data in results[:world_size]]
    add_recordings({rank: own for rank, (_, own) in enumerate(loaded) if own}, world_size)
    return [load_result(io.BytesIO(saved), ()) for saved, _ in loaded]


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _leave_together() -> None:
    dist.barrier()
    _leave()


def _hang_up(error: BaseException) -> None:
    """Close a failed rank's connections, so that peers that wait for it in a collective wake."""
    explained.close_connections(filter(None, [dist.group.WORLD, *hooks.groups()]))
    _leave()
    # A subgroup's connections last as long as anything refers to it, as a DDP model does.
    traceback.clear_frames(error.__traceback__)
    gc.collect()
