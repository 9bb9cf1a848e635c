"""Each program has one fault, and is cured by doing what the explanation says.

The causes that arise in a training loop are in test_explainer_causes.py.
"""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from everyrank import DeadlockError, launch


def shapes(rank, cured):
    dist.all_reduce(nn.functional.pad(torch.ones(1 + rank), (0, cured * (1 - rank))))


def dtypes(rank, cured):
    x = torch.ones(2, dtype=(torch.int32, torch.float32)[rank])
    dist.all_reduce(x.float() if cured else x)


def reductions(rank, cured):
    dist.all_reduce(torch.ones(1), (dist.ReduceOp.SUM, dist.ReduceOp.MAX)[rank and not cured])


def roots(rank, cured):
    dist.broadcast(torch.ones(1), 0 if cured else rank)


def splits(rank, cured):
    sent, expected = [1 + rank] * 2, torch.tensor([1 + rank] * 2)
    if cured:
        dist.all_to_all_single(expected, torch.tensor(sent))
    received = torch.ones(int(expected.sum()))
    dist.all_to_all_single(received, torch.ones(sum(sent)), expected.tolist(), sent)


def objects(rank, cured):
    dist.broadcast_object_list([None] * (2 if cured else 2 - rank), 0)


def models(rank, cured):
    model = DistributedDataParallel(nn.Linear(2, 2 if cured else 2 + rank), init_sync=False)
    model(torch.ones(2)).sum().backward()


def receiving_first(rank, cured):
    x = torch.ones(1)
    for call in (dist.send, dist.recv) if cured and rank else (dist.recv, dist.send):
        call(x, 1 - rank)


def tags(rank, cured):
    (dist.send, dist.recv)[rank](torch.ones(1), 1 - rank, tag=0 if cured else rank)


def dropped_handle(rank, cured):
    x, kept = torch.ones(1), []
    if rank:
        dist.recv(x, 0)
    elif cured:
        kept.append(dist.isend(x, 1))
    else:
        dist.isend(x, 1)
    for work in kept:
        work.wait()


def groups_made(rank, cured):
    dist.new_group([rank]) if not cured else [dist.new_group([each]) for each in range(2)]


def order_of_groups(rank, cured):
    groups = [dist.new_group(), dist.new_group()]
    for group in groups[:: 1 if cured else 1 - 2 * rank]:
        dist.barrier(group)


@pytest.mark.parametrize(
    ("program", "advice"),
    [
        (shapes, "Pad to a common one"),
        (dtypes, "convert to one dtype first"),
        (reductions, "All must pass the same op"),
        (roots, "different sources or destinations. All must pass the same"),
        (splits, "Exchange the counts first"),
        (objects, "Receivers must pass one as long"),
        (models, "Every rank must build and wrap the same model"),
        (receiving_first, "Let one side go in the other order"),
        (tags, "different tags or groups"),
        (dropped_handle, "Keep every handle, and wait on it"),
        (groups_made, "Every rank must make every group, in the same order"),
        (order_of_groups, "Follow one order on every rank"),
    ],
)
def test_following_the_advice_cures_the_program(program, advice):
    def run(cured):
        return launch(lambda: program(dist.get_rank(), cured), device="cpu", timeout=60)

    with pytest.raises(DeadlockError) as caught:
        run(cured=False)
    assert advice in " ".join(str(caught.value).split())
    assert run(cured=True) == [None, None]
