"""
Collectives
===========

Each process holds a tensor, and needs something from the others: their sum, a copy, one piece of
each. Which call does that, and what does every process hold afterwards?

Five calls do most of the work in this course, and one script runs them all. Read :lesson:`devices`
first.
"""

# %%

from everyrank import examples

examples.show("five_collectives.py")

# %%
# The first digit of a number tells you whose it is: 1 for rank 0, 2 for rank 1, and 3 for rank 2.

output = examples.show_run("torchrun --standalone --nproc-per-node 3 five_collectives.py")

# %%
# One rule holds for all of them: **every rank makes the same calls, in the same order, on tensors
# whose sizes and types fit**. Collectives are paired by their order alone. If one rank skips a
# call, the others wait for it, which is the subject of :lesson:`hangs`. And no call allocates its
# result, so a rank must know the size of what is coming, and pass in a tensor to be filled.
#
# What each one does
# ------------------
# Seen from outside, a collective turns a list of tensors, one per rank, into another such list. So
# one line of plain PyTorch can say exactly what to expect. ``demonstrate`` runs one of the script's
# functions on three ranks, asserts that it gives just that, and draws it. A value keeps the colour
# of the rank that it came from, and a new value is grey.

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing import assert_close

from everyrank import current_device, figures, launch

N = 3
script = examples.load("five_collectives.py")
rows = list(torch.tensor([[11.0, 12, 13], [21, 22, 23], [31, 32, 33]]))


def mine(xs: Sequence[Tensor]) -> Tensor:
    return xs[dist.get_rank()].to(current_device(), copy=True)


def demonstrate(operation: Callable, before: Sequence, expected: Sequence, title: str) -> None:
    after = launch(lambda: operation(mine(before)), world_size=N)
    assert_close(after, expected)

    fig, ax = figures.subplots(figsize=(3.8, 1.8))
    figures.draw_placement(ax, before, after)
    ax.set_title(title, size=10)
    held = [[x.int().tolist() for x in xs] for xs in (before, after)]
    changes = [f"Rank {r}: {held[0][r]} before, {held[1][r]} after." for r in range(N)]
    figures.show(fig, alt=" ".join([f"{title}.", *changes]))


total = torch.stack(rows).sum(dim=0)
assert output.count(f"-> {total.int().tolist()}") == N
demonstrate(script.all_reduce, rows, [total] * N, "All-reduce: every rank gets the sum")

# %%
# To *reduce* is to combine tensors element by element. The sum is the default, and
# ``op=dist.ReduceOp.MAX``, ``MIN`` and ``PRODUCT`` are among the others. **All-reduce** is how
# ranks combine their gradients in training.
#
# **Broadcast** copies one rank's tensor over everyone else's. It gives all ranks the same initial
# weights.

demonstrate(script.broadcast, rows, [rows[0]] * N, "Broadcast: every rank gets rank 0's tensor")

# %%
# **All-gather** puts a tensor back together, in rank order, when each rank stores only one piece of
# it, called a *shard*.

pieces = [row[:1] for row in rows]
whole = torch.cat(pieces)
demonstrate(script.all_gather, pieces, [whole] * N, "All-gather: every rank gets every piece")

# %%
# **Reduce-scatter** adds the tensors up, and leaves each rank with one shard of the sum.

shards = total.chunk(N)
demonstrate(script.reduce_scatter, rows, shards, "Reduce-scatter: each gets a piece of the sum")

# %%
# In an **all-to-all**, each rank sends its first piece to rank 0, its second to rank 1, and so on.
# It takes data to the rank that should work on it.

demonstrate(script.all_to_all, rows, list(torch.stack(rows).T), "All-to-all: rows become columns")

# %%
# The last three each have two forms. One takes a list of pieces. The other, with the suffix
# ``_single``, takes a single tensor that holds them all. What do you get from a reduce-scatter, and
# then an all-gather of its result?


def two_halves() -> Tensor:
    x, shard = mine(rows), torch.empty(1, device=current_device())
    dist.reduce_scatter_single(shard, x)  # Once called reduce_scatter_tensor.
    dist.all_gather_single(x, shard)  # Once called all_gather_into_tensor.
    return x


sums = launch(two_halves, world_size=N)
assert_close(sums, [total] * N)
print("On every rank:", sums[0].tolist())

# %%
# An all-reduce. Much of the course rests on this. A fast all-reduce is built from these two halves
# (:lesson:`ring_all_reduce`). And between them each rank holds just one shard, so work done there
# is divided among the ranks: :lesson:`zero_from_scratch` uses that for the optimizer's step.
#
# The other calls
# ---------------
# The :doc:`cheat sheet </cheat_sheet>` has an example of each of these. Like broadcast, three more
# collectives single out one rank, the *root*, which every rank names as ``src`` (source) or ``dst``
# (destination):
#
# - ``reduce`` leaves the sum on the root alone, which is enough for a number that only the root
#   logs. The other ranks' tensors may be used as scratch space, so don't read them afterwards.
# - ``scatter`` deals the root's pieces out, one to each rank.
# - ``gather`` is the reverse: the root collects a piece from each rank, in rank order.
#
# ``barrier`` moves no data. No rank gets past it until all have reached it, which matters when they
# share something outside PyTorch: a folder, or the terminal in which the script's ranks took turns.
#
# ``send`` and ``recv`` are *point-to-point* operations, not collectives: only the two ranks
# concerned call anything. ``send`` may wait until the other rank receives. So if every rank sends
# to its neighbour first and receives second, all can wait for ever. ``isend`` and ``irecv`` only
# start the transfer, and return a *handle*, whose ``wait()`` you call when you need it to be
# finished. ``batch_isend_irecv`` starts several together, so that their order can't cause a hang.
# :lesson:`ring_all_reduce` is built on it.
#
# Mistakes that raise no error
# ----------------------------
# Every call so far wrote its result into a tensor that we passed in. This attempt to log the total
# of a loss forgets that, twice. Predict ``returned`` and ``loss`` on rank 0, whose loss is 1.


def log_total_loss(copy: bool = False) -> tuple[None, float]:
    loss = torch.tensor(dist.get_rank() + 1.0, device=current_device())
    returned = dist.all_reduce(loss.detach().clone() if copy else loss.detach())
    return returned, loss.item()


returned, loss = launch(log_total_loss, world_size=N)[0]
assert returned is None and loss == 1 + 2 + 3
assert launch(log_total_loss, True, world_size=N)[0] == (None, 1)
print(f"returned: {returned}, loss: {loss}")

# %%
# The call returns ``None``, so ``x = dist.all_reduce(x)`` loses your tensor. And ``detach()``
# shares memory with the original, so the rank's own loss was overwritten. Clone what you want to
# keep.
#
# Another mistake is to make the list for an all-gather as ``[tensor] * N``. That holds one
# tensor ``N`` times, so the pieces overwrite each other. PyTorch raises no error, but ``launch``
# refuses such a list.
#
# Starting now, waiting later
# ---------------------------
# With ``async_op=True``, a collective returns a handle too. The backend carries on in the
# background while the rank does something else.
#
# To prove that the call returns early, the other ranks hold back until rank 0 tells them that it is
# past it. We ask for the CPU, whose backend lets a send overtake an unfinished collective.


def start_then_wait() -> tuple[bool, Tensor]:
    x, go_ahead = mine(rows), torch.zeros(1)
    if dist.get_rank() != 0:
        dist.recv(go_ahead, src=0)

    handle = dist.all_reduce(x, async_op=True)
    finished_at_once = handle.is_completed()
    if dist.get_rank() == 0:  # Any work that leaves x alone can go here.
        for other in range(1, N):
            dist.send(go_ahead, dst=other)
    handle.wait()
    return finished_at_once, x


finished_at_once, result = launch(start_then_wait, world_size=N, device="cpu")[0]
assert not finished_at_once
assert_close(result, total)
print(f"Finished when the call returned: {finished_at_once}. After wait(): {result.tolist()}")

# %%
# Until ``wait()``, the tensor belongs to the backend: a read may see the old values, the new ones
# or a mixture, and a write may spoil the sum. On a GPU, ``wait()`` normally doesn't stop Python. It
# makes the device's later work wait for the result.
#
# In depth: which collectives carry gradients?
# --------------------------------------------
# None of those above. With ``dist.all_reduce`` between the weights and the loss, each rank gets the
# gradient of its own loss only, as if the call weren't there. The only sign is a warning that "an
# autograd kernel was not registered". But each rank's input reaches every rank's loss, so the
# backward pass must communicate too.
#
# PyTorch's *functional collectives* do that. They return a new tensor, and autograd follows them.
# Their module's name is still private, but the older ``torch.distributed.nn.functional`` is
# deprecated in its favour. We give each rank a different loss, and check four of them against
# autograd in one process. PyTorch's ``CommDebugMode``, which counts the collectives called inside
# it, shows what each backward pass does.

import torch.distributed._functional_collectives as functional
from torch.distributed.tensor.debug import CommDebugMode


def functional_gradients() -> dict[str, tuple[Tensor, list[str]]]:
    x, results = mine(rows).requires_grad_(), {}
    everyone = dist.group.WORLD  # The group of all ranks, which dist's calls use by default.
    outputs = {
        "all_reduce": functional.all_reduce(x, "sum", everyone),
        "all_gather": functional.all_gather_single(x, 0, everyone),
        "reduce_scatter": functional.reduce_scatter_single(x, "sum", 0, everyone),
        "all_to_all": functional.all_to_all_single(x, None, None, everyone),
    }
    for name, y in outputs.items():
        loss = (dist.get_rank() + 1) * y.square().sum()  # Squared, so that gradients differ.
        with CommDebugMode() as mode:
            (gradient,) = torch.autograd.grad(loss, x)
        results[name] = gradient, [call.__name__ for call in mode.get_comm_counts()]
    return results


on_ranks = launch(functional_gradients, world_size=N)
xs = torch.stack(rows).requires_grad_()
for name, ys, backward in [
    ("all_reduce", [xs.sum(dim=0)] * N, "all_reduce"),
    ("all_gather", [xs.flatten()] * N, "reduce_scatter"),
    ("reduce_scatter", xs.sum(dim=0).chunk(N), "all_gather"),
    ("all_to_all", xs.T, "all_to_all"),
]:
    losses = [(rank + 1) * y.square().sum() for rank, y in enumerate(ys)]
    (expected,) = torch.autograd.grad(losses, xs)
    gradients, calls = zip(*(results[name] for results in on_ranks), strict=True)
    assert_close(list(gradients), list(expected))
    (call,) = calls[0]
    assert call.startswith(backward)
    print(f"{name:>14} has the right gradient, by way of {backward}")

# %%
# The pattern is autograd's usual one: what was copied on the way forward is summed on the way back,
# and the reverse. So all-gather and reduce-scatter are each other's backward pass, and all-reduce
# and all-to-all are their own. You need this only when a collective lies between the weights and
# the loss. For metrics, and for gradients that are already computed, use the plain ones.
#
# Next, :lesson:`object_collectives` moves things that aren't tensors.
#
# Exercise
# --------
# A vector of scores is too long for one device, so each rank holds a shard. Return this rank's
# shard of the softmax of the whole vector, without gathering it. Two all-reduces of one number each
# are enough. Subtract the largest score before ``exp``, or it will overflow.

from everyrank import check, record


def sharded_softmax(shard: Tensor) -> Tensor:
    raise NotImplementedError


# %%
# The check compares with ``softmax`` in one process, on large scores that are close together and
# then far apart, on three ranks and on two. To see what you send, it uses the course's ``record``,
# which makes a *timeline*: a list of the collectives called inside it, with their sizes.


def test_sharded_softmax() -> None:
    ranks = dist.get_world_size()
    for spread in (1, 100):
        scores = 1000 + spread * torch.tensor([0.0, 2, 1, 5, 3, 4])
        with record() as timeline:
            got = sharded_softmax(mine(scores.chunk(ranks)))
        wanted = mine(scores.softmax(dim=0).chunk(ranks))
        assert got.isfinite().all(), "the result isn't finite: did exp overflow, or underflow?"
        assert torch.allclose(got, wanted), f"got {got.cpu()} in place of {wanted.cpu()}"
        largest = max(call.bytes for call in timeline.collectives())
        assert largest < scores.nbytes, "one of your collectives is as large as the whole vector"


check(test_sharded_softmax, world_size=(N, 2))

# %%
# .. dropdown:: Solution
#
#    .. code-block:: python
#
#       def sharded_softmax(shard: Tensor) -> Tensor:
#           largest = shard.max()
#           dist.all_reduce(largest, op=dist.ReduceOp.MAX)
#           exps = (shard - largest).exp()
#           total = exps.sum()
#           dist.all_reduce(total)
#           return exps / total
#
# .. dropdown:: A plausible wrong answer
#
#    The shift cancels out only if every rank subtracts the same number. Here each subtracts its own
#    largest score. The results still add up to 1, which makes the mistake easy to miss.
#
#    .. code-block:: python
#
#       def sharded_softmax(shard: Tensor) -> Tensor:
#           exps = (shard - shard.max()).exp()
#           total = exps.sum()
#           dist.all_reduce(total)
#           return exps / total
