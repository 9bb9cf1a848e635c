"""Enter each operation that PyTorch begins, and each wait for one, in this process's ledger."""

import contextlib
import functools
import threading
import weakref
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from everyrank._torch import source
from everyrank._torch.c10d import Call, Proceed, intercept, work_in
from everyrank._watch.ledger import Ledger, Pending, now
from everyrank._watch.records import ANY_RANK, Op, Series, Terms
from everyrank._watch.sites import find_site, stack_of

# A wait with a shorter timeout than this is the reader polling, not hanging.
_POLLING = timedelta(minutes=1)

ledger: Ledger | None = None
_undo: contextlib.ExitStack | None = None
_series: weakref.WeakKeyDictionary[dist.ProcessGroup, Series | None] = weakref.WeakKeyDictionary()


def install(book: Ledger | None = None) -> None:
    """Put the hooks in place. Without a ledger, they only pass calls on."""
    global _undo, ledger
    if _undo is None:
        _undo = intercept(_call, _new_group, _work_wait, _tensor_wait, _future_wait, _new_world)
    ledger = book


def remove() -> None:
    global _undo, ledger
    if _undo is not None:
        _undo.close()
    _undo = ledger = None


def _call(call: Call, caller: FrameType | None, proceed: Proceed) -> Any:
    if (book := ledger) is None or (op := _describe(call, book)) is None:
        return proceed()
    if call.in_memory_order and book.board and len(op.group_ranks) > 1:
        _check_layout(call)
    thread = threading.current_thread()
    foreign = isinstance(thread, threading._DummyThread)
    op.in_thread = thread is not threading.main_thread() and not foreign
    site = op.site = find_site(caller, foreign)
    if site and site.through == source.FSDP and op.name == "all_gather":
        op.terms = op.terms._replace(subject=source.fsdp_unit(stack_of(caller)))
    elif site and site.through == source.DDP_CONSTRUCTOR:
        book.models.update(source.ddps_being_built(stack_of(caller)))
    if call.timeout is not None and call.timeout < _POLLING:
        # The program expects that some ranks may stay away, and gets an error to catch if so.
        op.series = op.series._replace(kind="monitored")
        book.broken.add(op.series)
    result = _begin(book, op, proceed)
    if (work := work_in(result)) is None:
        op.end = now()
    else:
        own = site is not None and site.function in ("isend", "irecv") and not site.through
        must_be_kept = own and all(tensor.is_cpu for tensor in call.outputs)
        outputs = [_address(tensor) for tensor in call.outputs]
        book.track(Pending(op, work, outputs, must_be_kept, weakref.ref(call.group)))
    return result


def _check_layout(call: Call) -> None:
    """NCCL refuses a tensor with gaps. Gloo works on the gaps too, and says nothing."""
    for tensor in call.alike:
        if tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_contiguous():
            by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
            if not tensor.permute(by_stride).is_contiguous():
                raise ValueError(
                    f"The tensor given to {call.name} is not contiguous: it has shape "
                    f"{list(tensor.shape)} and strides {list(tensor.stride())}. Gloo would give "
                    "wrong results, and overwrite its neighbours. Pass a copy made with "
                    ".contiguous(), and copy the result back."
                )


def _new_world(group: dist.ProcessGroup) -> None:
    if (book := ledger) is not None:
        whole = group.size() == book.world_size and dist.get_backend(group) != "fake"
        book.world += whole
        book.in_job = whole and group.rank() == book.rank
        book.renumbered |= whole and not book.in_job


def _describe(call: Call, book: Ledger) -> Op | None:
    """Return None if the group's ranks are not this job's."""
    if call.group not in _series:
        _series[call.group] = _series_of(call.group, book)
    if (series := _series[call.group]) is None:
        return None
    name, rank, ranks = call.name, book.rank, series.ranks
    shapes = tuple([(_dtype_name(t.dtype), tuple(t.shape)) for t in call.alike])
    size = sum([t.numel() * t.element_size() for t in call.alike])
    size *= len(ranks) if call.one_share else 1

    if call.tag is not None:
        peer = ANY_RANK if call.peer is None else ranks[call.peer]
        ends = (rank, peer) if name == "send" else (peer, rank)
        series = Series("message", series.group, ends, call.tag, series.world)
        # A scalar fits a vector of one. Pipeline schedules in PyTorch 2.11 rely on it.
        shapes = tuple([(dtype, shape or (1,)) for dtype, shape in shapes])
        return Op(name, series, Terms("message", shapes), ranks, bytes=size, peer=peer)
    if name == "all_to_all":
        # Shares may be uneven, so only the dtype is common. Sizes are agreed pair by pair.
        op = Op(name, series, Terms(name, ((shapes[0][0], ()),)), ranks, bytes=size)
        for peer, (out, back) in zip(ranks, call.shares, strict=False):
            if peer != rank:
                op.shares += [((rank, peer), out), ((peer, rank), back)]
        return op
    if call.root is not None and not 0 <= call.root < len(ranks):
        return None  # The backend has the error for this.
    root = None if call.root is None else ranks[call.root]
    return Op(name, series, Terms(name, shapes, call.reduction, root), ranks, bytes=size)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _series_of(group: dist.ProcessGroup, book: Ledger) -> Series | None:
    try:
        ranks = tuple(dist.get_process_group_ranks(group))
        ours = book.in_job and dist.get_backend(group) != "fake"
    except (KeyError, ValueError):  # A group that was built without new_group.
        return None
    return Series("collective", group.group_name, ranks, world=book.world) if ours else None


def _new_group(ranks: Any, members_only: bool, caller: FrameType | None, proceed: Proceed) -> Any:
    if (book := ledger) is None or not (dist.is_initialized() and book.in_job):
        return proceed()
    world = tuple(range(book.world_size))
    try:
        members = world if ranks is None else tuple(sorted(map(int, ranks)))
    except (TypeError, ValueError):
        return proceed()  # PyTorch has the error for this.
    callers = members if members_only else world
    if not (book.rank in callers and set(members) <= set(world)):
        return proceed()
    series = Series("new_group", "", callers, world=book.world)
    terms = Terms("new_group", members=members)
    return _begin(book, Op("new_group", series, terms, members, find_site(caller)), proceed)


def _begin(book: Ledger, op: Op, proceed: Proceed) -> Any:
    book.begin(op)
    thread = threading.get_ident()
    if op.series.kind != "monitored":
        book.waiting[thread] = [op]  # Some block right here, such as new_group.
    try:
        return proceed()
    except Exception as error:
        if isinstance(error, dist.DistError) or op.name == "monitored_barrier":
            book.broken.add(op.series)
        else:
            book.reject(op)
        raise
    finally:
        book.waiting.pop(thread, None)


def _wait(book: Ledger, entries: list[Pending], proceed: Proceed, polling: bool = False) -> Any:
    thread = threading.get_ident()
    if not polling:
        book.waiting[thread] = [entry.op for entry in entries]
    try:
        result = proceed()
    except BaseException:
        for entry in entries:
            book.broken.add(entry.op.series)
            if not polling:
                book.finish(entry, failed=True)
        raise
    finally:
        book.waiting.pop(thread, None)
    for entry in entries:
        book.finish(entry)
    return result


def _work_wait(work: dist.Work, timeout: timedelta, proceed: Proceed) -> Any:
    if (book := ledger) is None or (entry := book.pending.get(id(work))) is None:
        return proceed()
    polling = isinstance(timeout, timedelta) and timedelta(0) < timeout < _POLLING
    return _wait(book, [entry], proceed, polling)


def _future_wait(proceed: Proceed) -> Any:
    return proceed() if ledger is None else _wait(ledger, [], proceed)


def _tensor_wait(tensor: torch.Tensor, proceed: Proceed) -> Any:
    if (book := ledger) is None:
        return proceed()
    if not (address := _address(tensor)):  # An empty tensor could be any operation's result.
        return _wait(book, [], proceed)
    with book.lock:
        entries = [entry for entry in book.pending.values() if address in entry.outputs]
    return _wait(book, entries, proceed)


def _address(tensor: torch.Tensor) -> int:
    try:
        return tensor.data_ptr() - int(tensor.storage_offset()) * tensor.element_size()
    except RuntimeError:  # A sparse tensor has none.
        return 0
