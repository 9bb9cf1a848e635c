"""What ``everyrank._torch.c10d`` assumes of PyTorch's dispatcher and of its private functions."""

import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from everyrank import launch
from everyrank._torch import c10d

LIMIT = timedelta(seconds=50)
LOCAL = {"check_for_nan"}  # It takes no group, and communicates nothing.


def operators():
    names = torch._C._dispatch_get_all_op_names()
    return {name.removeprefix("c10d::") for name in names if name.startswith("c10d::")}


def test_pytorch_has_no_c10d_operator_that_we_do_not_know():
    assert operators() - c10d.OPERATORS.keys() - LOCAL == set()


@pytest.mark.parametrize("name", sorted(operators() & c10d.OPERATORS.keys()))
def test_an_operators_arguments_are_where_we_read_them(name):
    form = c10d.OPERATORS[name]
    types = {a.name: str(a.type) for a in getattr(torch.ops.c10d, name).default._schema.arguments}
    assert "process_group" in types
    assert all("Tensor" in list(types.values())[at] for at in (0, form.alike or 0))
    assert ("reduce_op" in types) == ("reduce" in form.name)
    assert ("root_rank" in types) == (form.name in ("broadcast", "reduce", "gather", "scatter"))
    assert ("tag" in types) == (form.name in ("send", "recv"))


def test_every_call_and_wait_is_intercepted_until_that_is_undone():
    def program():
        rank, x, seen = dist.get_rank(), torch.ones(2), []

        def on_call(call, caller, proceed):
            seen.append((call.name, call.reduction, call.root, call.peer, call.tag, call.shares))
            assert caller.f_code.co_filename.endswith(".py")
            result = proceed()
            assert isinstance(c10d.work_in(result), dist.Work)
            return result

        def note(name):
            return lambda *args: seen.append(name) or args[-1]()

        def on_new_group(ranks, members_only, timeout, caller, proceed):
            seen.append((ranks, members_only, timeout))
            return proceed()

        def on_split(parent, caller, proceed):  # A real split is tested on the simulator.
            seen.append(("split", parent.size()))

        waits = note("work"), note("tensor"), note("future")
        with c10d.intercept(on_call, on_new_group, on_split, *waits, seen.append):
            dist.group.WORLD.split_group([0, 1], group_name="part")
            dist.reduce(x, 1, dist.ReduceOp.MAX, async_op=True).get_future().wait()
            dist.all_to_all_single(torch.ones(2 + 2 * rank), torch.ones(3), [1 + rank] * 2, [1, 2])
            functional.all_reduce(x, "sum", dist.group.WORLD).wait()
            functional.all_reduce(x.to("meta"), "sum", dist.group.WORLD)
            pair = dist.new_group([0, 1], LIMIT, use_local_synchronization=True)
            assert c10d.timeout_of(pair) == LIMIT
            work = dist.isend(x, 0, tag=5) if rank else dist.irecv(x, tag=5)
            work.wait()
        dist.barrier()
        return seen, rank or c10d.sender_of(work)

    with warnings.catch_warnings(action="error"):
        seen, sender = launch(program, device="cpu", explain=False, timeout=60)[0]
    assert sender == 1 and seen == [
        ("split", 2),
        ("reduce", "MAX", 1, None, None, []),
        "future",
        ("all_to_all", None, None, None, None, [(1, 1), (2, 1)]),
        "work",
        ("all_reduce", "SUM", None, None, None, []),
        "tensor",
        ([0, 1], True, LIMIT),
        ("recv", None, None, None, 5, []),
        "work",
    ]


def test_the_compiler_leaves_a_hidden_function_and_its_callees_alone():
    graphs = []

    def inner(x):
        return x.sin() + 1

    def outer(x):
        return inner(x) * 2

    compiled = torch.compile(c10d._uncompiled(outer), backend=lambda g, _: graphs.append(g) or g)
    assert compiled(torch.zeros(1)) == 2 and graphs == []


def test_a_compiled_caller_does_not_trace_into_a_hook():
    traced = []

    def hook(x):
        traced.append(torch.compiler.is_compiling())
        return x + 1

    hidden = c10d._uncompiled(hook)
    assert torch.compile(lambda x: hidden(x * 2) * 3, backend="eager")(torch.ones(1)) == 9
    assert traced == [False]
