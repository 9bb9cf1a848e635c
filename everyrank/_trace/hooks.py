"""Enter each operation that PyTorch begins, and each wait for one, in this process's log."""

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from everyrank._torch import source
from everyrank._torch.c10d import Call, Proceed, intercept, timeout_of, work_in
from everyrank._trace import queued
from everyrank._trace.call_log import MOST_PENDING, CallLog, Pending, now
from everyrank._trace.pitfalls import find_pitfall, layout_of
from everyrank._trace.records import ANY_RANK, Op, Series, Site, Terms, as_ranks
from everyrank._trace.sites import find_site, stack_of

# A wait with a shorter timeout than this is the reader polling, not hanging.
POLLING = timedelta(minutes=1)
# NCCL's default timeout, which DeepSpeed gives every backend. A shorter one is the script's choice.
_LEAST_DEFAULT = timedelta(minutes=10)
_FOR_EVER = timedelta(0)

call_log: CallLog | None = None
_undo: contextlib.ExitStack | None = None
on_default_group: Callable[[dist.ProcessGroup | None], bool] | None = None
"""Told of a new default group, and with None of its end. It says whether it took charge."""
on_step: Callable[[], object] | None = None
"""Told of each step of an optimizer."""
# Each group's series, for the CPU and for an accelerator.
_series: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[Series, Series] | None]
_series = weakref.WeakKeyDictionary()


def install(log: CallLog | None = None) -> None:
    """Put the hooks in place. Without a log, they only pass calls on."""
    global _undo, call_log
    if _undo is None:
        _undo = intercept(
            _harmless(_call),
            _harmless(_new_group),
            _harmless(_split_group),
            _harmless(_work_wait),
            _harmless(_tensor_wait),
            _harmless(_future_wait),
            _new_world,
        )
        _undo.enter_context(queued.minding_graphs())
        _undo.enter_context(register_optimizer_step_post_hook(_step))
    call_log = log


def remove() -> None:
    global _undo, call_log
    call_log = None
    if _undo is not None and on_default_group is None:
        _undo.close()
        _undo = None


def groups() -> list[dist.ProcessGroup]:
    """Return those that have been used, and still exist."""
    # Another thread may be adding one, and only this way of listing them is atomic.
    return [group for reference in _series.keyrefs() if (group := reference()) is not None]


def own_timeout(op: Op) -> float | None:
    """Return the seconds after which a wait for ``op`` gives up, if fewer than by default."""
    seconds = op.timeout
    if seconds is None and not op.on_device:
        found = (timeout_of(group) for group in groups() if group.group_name == op.series.group)
        seconds = limit.total_seconds() if (limit := next(found, None)) else None
    return seconds if seconds and seconds < _LEAST_DEFAULT.total_seconds() else None


def _step(*_: object) -> None:
    if torch.compiler.is_compiling():  # A count would have the step compiled again each time.
        return
    if (log := call_log) is not None:
        log.note_step()
    if on_step is not None:
        on_step()


def _harmless(handler: Callable[..., Any]) -> Callable[..., Any]:
    """In somebody's own job, a fault of ours ends the watching, and the call goes ahead."""

    def hook(*args: Any) -> Any:
        proceed = args[-1]
        if (log := call_log) is None:
            return proceed()
        if log.strict:
            return handler(log, *args)
        results: list[Any] = []
        made = False

        def once() -> Any:
            nonlocal made
            made = True
            results.append(proceed())
            return results[0]

        try:
            return handler(log, *args[:-1], once)
        except Exception as error:
            if error is log.verdict or (made and not results):
                raise
            give_up(log, error)
        return results[0] if made else proceed()

    return hook


def give_up(log: CallLog, error: BaseException) -> None:
    global call_log
    if not log.unreliable:
        say(f"rank {log.rank} is no longer watched, after {error!r}. The job goes on.")
    log.unreliable = True
    if call_log is log:
        call_log = None
    log.stop_comparing()  # Nobody is left to judge a call that was held back.


def say(text: str) -> None:
    with contextlib.suppress(Exception):  # The stream may be closed, or on a full disk.
        sys.stderr.write(f"everyrank: {text}\n")
        sys.stderr.flush()


def _call(log: CallLog, call: Call, caller: FrameType | None, proceed: Proceed) -> Any:
    if (op := _describe(call, log)) is None:
        return proceed()
    if log.matcher and len(op.group_ranks) > 1 and (pitfall := find_pitfall(call)):
        if log.strict:
            raise ValueError(pitfall)
        _warn(pitfall)
    foreign = False
    if threading.get_ident() != threading.main_thread().ident:
        foreign = isinstance(threading.current_thread(), threading._DummyThread)
        op.in_thread = not foreign
    site = op.site = find_site(caller, foreign)
    if subject := _subject(call, site, caller):
        op.terms = op.terms._replace(subject=subject)
    if site and site.through == source.DDP_CONSTRUCTOR:
        log.models.update(source.ddps_being_built(stack_of(caller)))
    if call.timeout is not None:
        op.timeout = call.timeout.total_seconds()
    if op.name == "monitored_barrier" and call.timeout is not None and call.timeout < POLLING:
        # The program expects that some ranks may stay away, and gets an error to catch if so.
        op.series = op.series._replace(kind="monitored")
        log.broken.add(op.series)
    result = _begin(log, op, proceed)
    if (work := work_in(result)) is None:
        op.end = now()
        if op.on_device:
            log.follow_on_device(op)
    else:
        own = site is not None and site.function in ("isend", "irecv") and not site.through
        outputs = [_address(tensor) for tensor in call.outputs]
        must_be_kept = own and not op.on_device
        # DDP makes the stream wait in C++, where no hook sees it.
        by_ddp = site is not None and site.through == source.DDP_BACKWARD
        after = sys.maxsize if by_ddp and op.on_device else None
        # The reducer keeps its buckets. A hook's tensors are new ones, whose addresses say nothing.
        if by_ddp and site and site.function is None and len(log.buckets) < MOST_PENDING:
            log.buckets[outputs[0]] += 1
        log.track(Pending(op, work, outputs, must_be_kept, weakref.ref(call.group), after))
    return result


def _subject(call: Call, site: Site | None, caller: FrameType | None) -> str | None:
    if site is None or site.through != source.FSDP:
        return layout_of(call)
    if call.name == "all_gather":
        return source.fsdp_unit(stack_of(caller))
    return ", ".join(source.fsdp_without_gradient(stack_of(caller)))


_warn = functools.lru_cache(64)(say)


def _new_world(group: dist.ProcessGroup | None) -> None:
    if on_default_group is not None and on_default_group(group):
        return
    if group is not None and (log := call_log) is not None:
        whole = group.size() == log.world_size and dist.get_backend(group) != "fake"
        log.world += whole
        log.in_job = whole and group.rank() == log.rank
        log.unreliable |= whole and not log.in_job


def _describe(call: Call, log: CallLog) -> Op | None:
    """Return None if the group's ranks are not this job's."""
    try:
        both = _series[call.group]
    except KeyError:
        both = _series[call.group] = _series_of(call.group, log)
    if both is None:
        return None
    first = call.outputs or call.alike
    on_device = bool(first) and not first[0].is_cpu
    if on_device:
        queued.device = first[0].device
    if op := _op(call, both[on_device], log.rank, on_device):
        op.on_device = on_device
    return op


def _op(call: Call, series: Series, rank: int, on_device: bool) -> Op | None:
    name, ranks = call.name, series.ranks
    root = call.root
    if root is not None:
        if not 0 <= root < len(ranks):
            return None  # The backend has the error for this.
        root = ranks[root]
    terms, size = _terms(name, call.reduction, root, *[(t.dtype, t.shape) for t in call.alike])
    size *= len(ranks) if call.one_share else 1

    if call.tag is not None:
        peer = ANY_RANK if call.peer is None else ranks[call.peer]
        ends = (rank, peer) if name == "send" else (peer, rank)
        tag = 0 if on_device else call.tag  # NCCL ignores it.
        series = Series("message", series.group, ends, tag, series.world)
        # A scalar fits a vector of one. Pipeline schedules in PyTorch 2.11 rely on it.
        shapes = tuple([(dtype, shape or (1,)) for dtype, shape in terms.tensors])
        return Op(name, series, Terms("message", shapes), ranks, bytes=size, peer=peer)
    if name == "all_to_all":
        # Shares may be uneven, so only the dtype is common. Sizes are agreed pair by pair.
        op = Op(name, series, Terms(name, ((terms.tensors[0][0], ()),)), ranks, bytes=size)
        for peer, (out, back) in zip(ranks, call.shares, strict=False):
            if peer != rank:
                op.shares += [((rank, peer), out), ((peer, rank), back)]
        return op
    return Op(name, series, terms, ranks, None, size)


@functools.lru_cache(1024)
def _terms(
    name: str, reduction: str | None, root: int | None, *tensors: tuple[torch.dtype, torch.Size]
) -> tuple[Terms, int]:
    """Return the tensors' bytes too."""
    shapes = tuple([(str(dtype).removeprefix("torch."), tuple(shape)) for dtype, shape in tensors])
    size = sum([dtype.itemsize * shape.numel() for dtype, shape in tensors])
    return Terms(name, shapes, reduction, root), size


def _series_of(group: dist.ProcessGroup, log: CallLog) -> tuple[Series, Series] | None:
    try:
        ranks = as_ranks(dist.get_process_group_ranks(group))
        backends = {part.rpartition(":")[2] for part in dist.get_backend_config(group).split(",")}
    except (KeyError, ValueError):  # A group that was built without new_group.
        return None
    series = Series("collective", group.group_name, ranks, world=log.world)
    ours = log.in_job and "fake" not in backends
    return (series, series._replace(tag=int(len(backends) > 1))) if ours else None


def _split_group(
    log: CallLog, parent: dist.ProcessGroup, caller: FrameType | None, proceed: Proceed
) -> Any:
    if (both := _series_of(parent, log)) is None:
        return proceed()
    series = both[0]._replace(kind="new_group")
    op = Op("split_group", series, Terms("split_group"), series.ranks, find_site(caller))
    return _begin(log, op, proceed)


def _new_group(
    log: CallLog,
    ranks: Any,
    members_only: bool,
    timeout: timedelta | None,
    caller: FrameType | None,
    proceed: Proceed,
) -> Any:
    if not (dist.is_initialized() and log.in_job):
        return proceed()
    world = tuple(range(log.world_size))
    try:
        members = world if ranks is None else tuple(sorted(map(int, ranks)))
    except (TypeError, ValueError):
        return proceed()  # PyTorch has the error for this.
    callers = members if members_only else world
    if not (log.rank in callers and set(members) <= set(world)):
        return proceed()
    series = Series("new_group", "", callers, world=log.world)
    terms = Terms("new_group", members=members)
    op = Op("new_group", series, terms, members, find_site(caller))
    op.timeout = timeout.total_seconds() if isinstance(timeout, timedelta) else None
    return _begin(log, op, proceed)


def _begin(log: CallLog, op: Op, proceed: Proceed) -> Any:
    log.begin(op)
    thread = threading.get_ident()
    if op.series.kind != "monitored":
        log.waiting[thread] = [op]  # Some block right here, such as new_group.
    try:
        return proceed()
    except Exception as error:
        if isinstance(error, dist.DistError) or op.name == "monitored_barrier":
            log.broken.add(op.series)
        else:
            log.reject(op)
        raise
    finally:
        log.waiting.pop(thread, None)


def _wait(log: CallLog, entries: list[Pending], proceed: Proceed, polling: bool = False) -> Any:
    thread = threading.get_ident()
    if not polling:
        log.waiting[thread] = [entry.op for entry in entries]
    try:
        result = proceed()
    except BaseException:
        for entry in entries:
            log.broken.add(entry.op.series)
            if not polling:
                log.finish(entry, failed=True)
        raise
    finally:
        log.waiting.pop(thread, None)
    for entry in entries:
        log.finish(entry)
        if entry.op.on_device:  # Only the stream has waited. Its handle would keep its tensors.
            log.follow_on_device(entry.op)
    return result


def _work_wait(log: CallLog, work: dist.Work, timeout: timedelta, proceed: Proceed) -> Any:
    if (entry := log.pending.get(id(work))) is None:
        return proceed()
    polling = False
    if isinstance(timeout, timedelta) and timeout > _FOR_EVER:
        entry.op.timeout, polling = timeout.total_seconds(), timeout < POLLING
    return _wait(log, [entry], proceed, polling)


def _future_wait(log: CallLog, proceed: Proceed) -> Any:
    return _wait(log, [], proceed)


def _tensor_wait(log: CallLog, tensor: torch.Tensor, proceed: Proceed) -> Any:
    if not (address := _address(tensor)):  # An empty tensor could be any operation's result.
        return _wait(log, [], proceed)
    with log.lock:
        entries = [entry for entry in log.pending.values() if address in entry.outputs]
    return _wait(log, entries, proceed)


def _address(tensor: torch.Tensor) -> int:
    try:
        return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()
    except RuntimeError:  # A sparse tensor has none.
        return 0
