"""Intercept every operation of ``torch.distributed``, and every wait for one.

DDP's reducer and the functional collectives never pass through the Python functions of
``torch.distributed``, but everything passes through the dispatcher's ``c10d`` operators. We put a
kernel in front of each, at the last stop before the backend.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._dynamo import eval_frame

Proceed = Callable[[], Any]
"""Does what PyTorch would have done."""

_KEY = torch._C.DispatchKey.BackendSelect
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)
_META = torch._C.DispatchKey.Meta  # Meta tensors mean a compiler's dry run.
_REDUCTIONS = {v.value: name for name, v in dist.ReduceOp.RedOpType.__members__.items()}


class _Form(NamedTuple):
    name: str
    alike: int | None = 0
    """The position of the tensors that must be alike on all ranks."""
    one_share: bool = False


OPERATORS = {
    "allreduce_": _Form("all_reduce"),
    "allreduce_coalesced_": _Form("all_reduce"),
    "broadcast_": _Form("broadcast"),
    "reduce_": _Form("reduce"),
    "allgather_": _Form("all_gather"),
    "_allgather_base_": _Form("all_gather", 1, True),
    "allgather_coalesced_": _Form("all_gather", 1, True),
    "allgather_into_tensor_coalesced_": _Form("all_gather", 1, True),
    "reduce_scatter_": _Form("reduce_scatter", 1),
    "_reduce_scatter_base_": _Form("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": _Form("reduce_scatter", 1),
    "gather_": _Form("gather", 1, True),
    "gather_into_tensor_": _Form("gather", 1, True),
    "scatter_": _Form("scatter", 0, True),
    "alltoall_": _Form("all_to_all", 1),
    "alltoall_base_": _Form("all_to_all", 1),
    "barrier": _Form("barrier", None),
    "monitored_barrier_": _Form("monitored_barrier", None),
    "send": _Form("send"),
    "recv_": _Form("recv"),
    "recv_any_source_": _Form("recv"),
}


class Call(NamedTuple):
    """An operator's arguments, whichever its form. Ranks are counted within the group."""

    name: str
    group: dist.ProcessGroup
    outputs: list[torch.Tensor]
    alike: list[torch.Tensor]
    """The tensors that must be alike on all ranks."""
    one_share: bool
    """Whether those are one rank's share of the whole."""
    reduction: str | None
    root: int | None
    peer: int | None
    tag: int | None
    shares: list[tuple[int, int]]
    """For all-to-all, the elements sent to each rank and received from it."""
    timeout: timedelta | None
    """The call's own, if it was given one."""
    in_memory_order: bool
    """Whether a backend takes the tensor's memory as it lies, without a look at its strides."""


def intercept(
    on_call: Callable[[Call, FrameType | None, Proceed], Any],
    on_new_group: Callable[[Any, bool, timedelta | None, FrameType | None, Proceed], Any],
    on_split_group: Callable[[dist.ProcessGroup, FrameType | None, Proceed], Any],
    on_work_wait: Callable[[dist.Work, timedelta, Proceed], Any],
    on_tensor_wait: Callable[[torch.Tensor, Proceed], Any],
    on_future_wait: Callable[[Proceed], Any],
    on_default_group: Callable[[dist.ProcessGroup | None], object],
) -> contextlib.ExitStack:
    """Route PyTorch's calls through these functions, until the result is closed."""
    undo = contextlib.ExitStack()
    c10d, functional = (torch.library.Library(n, "IMPL") for n in ("c10d", "_c10d_functional"))
    undo.callback(c10d._destroy)
    undo.callback(functional._destroy)
    for name in OPERATORS:
        if hasattr(torch.ops.c10d, name):
            c10d.impl(name, _uncompiled(_kernel(name, on_call)), _KEY.name, with_keyset=True)

    def wait_tensor(keys: Any, tensor: torch.Tensor) -> Any:
        operator = torch.ops._c10d_functional.wait_tensor.default
        proceed = functools.partial(operator.redispatch, keys & _BELOW, tensor)
        return proceed() if keys.has(_META) else on_tensor_wait(tensor, proceed)

    functional.impl("wait_tensor", _uncompiled(wait_tensor), _KEY.name, with_keyset=True)

    def patch(owner: Any, name: str, replacement: Callable[..., Any]) -> Any:
        original = getattr(owner, name)
        undo.callback(setattr, owner, name, vars(owner)[name])
        setattr(owner, name, _uncompiled(replacement))
        return original

    def work_wait(work: dist.Work, timeout: timedelta = timedelta(0)) -> Any:
        return on_work_wait(work, timeout, functools.partial(real_work_wait, work, timeout))

    def future_wait(future: Any) -> Any:
        return on_future_wait(functools.partial(real_future_wait, future))

    def new_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(real_new_group).bind(*args, **kwargs).arguments
        members_only = bool(given.get("use_local_synchronization"))
        proceed = functools.partial(real_new_group, *args, **kwargs)
        ranks, timeout = given.get("ranks"), given.get("timeout")
        return on_new_group(ranks, members_only, timeout, sys._getframe().f_back, proceed)

    def split_group(parent: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
        proceed = functools.partial(real_split_group, parent, *args, **kwargs)
        return on_split_group(parent, sys._getframe().f_back, proceed)

    def set_default(group: dist.ProcessGroup | None) -> None:
        real_set_default(group)
        on_default_group(group)

    real_split_group = patch(dist.ProcessGroup, "split_group", split_group)
    real_set_default = patch(dist.distributed_c10d, "_update_default_pg", set_default)
    real_work_wait = patch(dist.Work, "wait", work_wait)
    real_future_wait = patch(torch._C.Future, "wait", future_wait)
    real_new_group = patch(dist.distributed_c10d, "_new_group_with_tag", new_group)
    return undo


def work_in(result: Any) -> dist.Work | None:
    """Return the handle in an operator's result, if the backend gave one."""
    boxed = result[-1] if isinstance(result, tuple) else result
    return None if boxed is None else dist.Work.unbox(boxed)


def sender_of(work: dist.Work) -> int:
    """Return whose message a finished receive from any rank took."""
    return work._source_rank()


def timeout_of(group: dist.ProcessGroup) -> timedelta | None:
    """Return how long the group's backend for the CPU waits, as things are now."""
    try:
        timeout: timedelta = group._get_backend(torch.device("cpu")).options._timeout
    except (RuntimeError, AttributeError):  # It has none, or one with no options.
        return None
    return timeout


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Hide a hook from torch.compile, which tries to compile any Python that runs beneath it."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    # A caller that is being compiled would still trace into it. torch.compiler.disable sets this
    # too, but imports all of Dynamo and slows each call.
    vars(function)["_torchdynamo_disable"] = True
    return function


def _kernel(name: str, on_call: Callable[..., Any]) -> Callable[..., Any]:
    operator, form = getattr(torch.ops.c10d, name).default, OPERATORS[name]
    redispatch, unbox = operator._handle.redispatch_boxed, dist.ProcessGroup.unbox
    at = {argument.name: place for place, argument in enumerate(operator._schema.arguments)}
    # Trailing arguments that have their defaults are left out. None of these has a default.
    group_at, reduction_at, root_at = at["process_group"], at.get("reduce_op"), at.get("root_rank")
    peer_at, tag_at = at.get("dst", at.get("src")), at.get("tag")
    timeout_at = at.get("timeout", sys.maxsize)  # In most it has one: -1, for the group's.
    splits_at = at.get("input_split_sizes"), at.get("output_split_sizes")
    in_memory_order = name in ("allreduce_", "broadcast_", "reduce_")

    def kernel(keys: Any, *args: Any) -> Any:
        proceed = functools.partial(redispatch, keys & _BELOW, *args)
        if keys.has(_META):
            return proceed()
        group, outputs, shares = unbox(args[group_at]), _tensors_in(args[0]), []
        if form.name == "all_to_all":
            sent, received = (args[place] if place else None for place in splits_at)
            sent = _shares(args[1], sent, group.size())
            shares = list(zip(sent, _shares(args[0], received, group.size()), strict=False))
        is_limited = timeout_at < len(args) and args[timeout_at] >= 0
        call = Call(
            form.name,
            group,
            outputs,
            outputs if form.alike == 0 else _tensors_in(args[1]) if form.alike else [],
            form.one_share,
            _REDUCTIONS[args[reduction_at].op()] if reduction_at else None,
            root_at and args[root_at],
            peer_at and args[peer_at],
            tag_at and args[tag_at],
            shares,
            timedelta(milliseconds=args[timeout_at]) if is_limited else None,
            in_memory_order,
        )
        return on_call(call, sys._getframe().f_back, proceed)

    return kernel


def _tensors_in(value: Any) -> list[torch.Tensor]:
    """An argument is a tensor, a list of them, or a list of such lists."""
    if not isinstance(value, list):
        return [value]
    if value and isinstance(value[0], list):
        return [tensor for inner in value for tensor in inner]
    return value


def _shares(value: Any, splits: list[int] | None, count: int) -> list[int]:
    if not isinstance(value, torch.Tensor):
        return [tensor.numel() for tensor in value]
    if not splits:
        return [value.numel() // count] * count
    return [rows * value.shape[1:].numel() for rows in splits]
