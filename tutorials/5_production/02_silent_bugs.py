"""
Bugs that train without complaint
=================================

Nothing crashes, nothing hangs, and the loss goes down. How do you know that your ranks are
training the model that you meant?

You will make four easy mistakes, and find them all with one test, which takes two CPU processes and
catches five more. Read :lesson:`ddp_basics` first.
"""

# %%
# One word wrong
# --------------
# DDP hides your model's own methods, so it is tempting to reach for ``model.module`` and call that.
# Here is the ladder's DDP script with that one change.

from everyrank import examples

examples.show("ladder/ddp_bypassed.py", since="ladder/ddp.py")

# %%

output = examples.show_run("torchrun --standalone --nproc-per-node 2 ddp_bypassed.py")

# %%
# There is no error, and the loss falls. Nothing in that log gives the bug away. But a distributed
# program is only a faster way to compute what one process would compute on the whole batch, so
# there is a right answer to hold it against.

wrong, right = examples.losses(output), examples.one_device_losses()
print("two ranks: ", *(f"{loss:.4f}" for loss in wrong))
print("one device:", *(f"{loss:.4f}" for loss in right))
assert abs(wrong[0] - right[0]) < 2e-4 and abs(wrong[1] - right[1]) > 1e-3

# %%
# They part after the first update. That comparison is this lesson's one test.
#
# The yardstick
# -------------
# On a small problem the right answer is cheap. Ours has 64 samples, four classes and two layers, in
# float64 so that rounding can't be taken for a bug.

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from everyrank import check, current_device, figures, launch

torch.manual_seed(1)
inputs = torch.randn(64, 8, dtype=torch.float64)
labels = inputs[:, :4].argmax(dim=1)


def make_model(middle: Callable[[int], nn.Module] = nn.Identity) -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), middle(16), nn.Tanh(), nn.Linear(16, 4)).double()


def make_ddp(middle: Callable[[int], nn.Module] = nn.Identity) -> DistributedDataParallel:
    return DistributedDataParallel(make_model(middle).to(current_device()))


def mine(batch: Tensor) -> Tensor:
    """This rank's share of a batch, on its device."""
    return batch.chunk(dist.get_world_size())[dist.get_rank()].to(current_device())


def flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def train(model: nn.Module, batches: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
    """Take a step on each batch, and return how the weights changed."""
    before = flat(model.parameters())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for x, y in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    return flat(model.parameters()) - before


def gradient(model: nn.Module, loss: Tensor) -> Tensor:
    loss.backward()
    return flat(p.grad for p in model.parameters())


# %%
# Each mistake below is a function with a switch, ``fixed``. ``compare`` runs it both ways on two
# ranks, and measures how far the worse rank is from one process, relative to the right answer.


def compare(name: str, run: Callable[[bool], Tensor], expected: Tensor) -> None:
    def distance(fixed: bool) -> float:
        errors = torch.stack([(result - expected).norm() for result in launch(run, fixed)])
        return (errors.max() / expected.norm()).item()

    broken, repaired = distance(False), distance(True)
    assert broken > 1e-3 and repaired < 1e-12, (broken, repaired)
    print(f"{name}: {broken:.1%} from one process. Fixed: equal to 12 digits.")


# %%
# 1. Going around the wrapper
# ---------------------------
# This is the script's bug. It is DDP's ``forward`` that prepares the averaging of gradients.
# Without it, ``backward()`` sends nothing and each rank trains a model of its own.


def around_the_wrapper(fixed: bool) -> Tensor:
    ddp = make_ddp()
    return train(ddp if fixed else ddp.module, [(mine(inputs), mine(labels))] * 30)


compare("calling ddp.module", around_the_wrapper, train(make_model(), [(inputs, labels)] * 30))

# %%
# Can you at least count on a bug to make the loss worse? Guess which run reports the lower one.


def logged(fixed: bool) -> tuple[Tensor, Tensor]:
    ddp, x, y = make_ddp(), mine(inputs), mine(labels)
    losses = []
    for _ in range(30):
        losses.append(F.cross_entropy(ddp.module(x), y).detach())
        train(ddp if fixed else ddp.module, [(x, y)])
    return torch.stack(losses), flat(ddp.parameters())


curves = {}
for name, fixed in [("ddp.module(x)", False), ("ddp(x)", True)]:
    (losses_0, weights_0), (losses_1, weights_1) = launch(logged, fixed)
    assert torch.equal(weights_0, weights_1) == fixed  # With the bug, the replicas drift apart.
    curves[name] = (losses_0 + losses_1) / 2
assert curves["ddp.module(x)"][-1] < curves["ddp(x)"][-1]

# %%

figures.show_curves(
    curves,
    xlabel="step",
    ylabel="mean loss of the ranks (nats)",
    title="The bug has the better loss",
    alt="Two losses that fall smoothly. The one that goes around the wrapper ends lower.",
)

# %%
# When the same samples come round again, half of them are easier to fit, so the broken run looks
# like an improvement. Send every training pass through the wrapper, and keep ``ddp.module`` for
# saving and evaluating.
#
# 2. A gather that drops gradients
# --------------------------------
# A *contrastive* loss asks each sample, the query, to pick out its partner among the keys of the
# whole batch, so the ranks gather their keys. But autograd doesn't follow ``dist.all_gather``: the
# keys arrive as constants. The loss has the right value, and ``backward()`` still runs, through
# the queries alone.
#
# Every rank used your keys, so their gradient is the sum of what every rank computed for them.


def gather(x: Tensor) -> Tensor:
    """All ranks' rows, in rank order."""
    pieces = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, x)
    return torch.cat(pieces)


class GatherWithGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return gather(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        total = grad.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return mine(total)


partners = inputs + 0.5 * inputs.roll(1, dims=1)  # a distorted view of each sample


def contrastive(fixed: bool) -> Tensor:
    ddp = make_ddp()
    queries, keys = ddp(torch.stack([mine(inputs), mine(partners)]))  # (32, 4) each
    keys = GatherWithGradient.apply(keys) if fixed else gather(keys)  # (64, 4)
    return gradient(ddp, F.cross_entropy(queries @ keys.T, mine(torch.arange(64))))


model = make_model()
loss = F.cross_entropy(model(inputs) @ model(partners).T, torch.arange(64))
compare("all_gather in a loss", contrastive, gradient(model, loss))

# %%
# This is why the test compares gradients: comparing losses would have passed. Whenever a collective
# stands between the weights and the loss, ask what its backward pass is. :lesson:`collectives`
# works out the common ones.
#
# 3. BatchNorm sees one rank
# --------------------------
# BatchNorm normalises by the statistics of the batch in front of it, which is now one rank's share.
# Its running averages, used in evaluation, are *buffers*, which have no gradient to average. DDP
# copies rank 0's to the others before each forward pass, and then each rank updates its own.
#
# The shortest cure is to let the layer see the whole batch, with the gather from above.


class WholeBatchNorm(nn.BatchNorm1d):
    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        return mine(super().forward(GatherWithGradient.apply(x)))


def batch_norm(fixed: bool) -> Tensor:
    ddp = make_ddp(WholeBatchNorm if fixed else nn.BatchNorm1d)
    train(ddp, [(mine(inputs), mine(labels))] * 5)
    return ddp.module.eval()(inputs.to(current_device())).detach()


on_rank_0, on_rank_1 = launch(batch_norm, False)
assert not torch.allclose(on_rank_0, on_rank_1)  # the same inputs, and different predictions

model = make_model(nn.BatchNorm1d)
train(model, [(inputs, labels)] * 5)
compare("BatchNorm per rank", batch_norm, model.eval()(inputs).detach())

# %%
# On GPUs, ``nn.SyncBatchNorm.convert_sync_batchnorm(model)`` has the same effect and sends only the
# statistics. Either way, every such layer now waits for all ranks, so with a large per-rank batch
# many people accept statistics per rank. If you do, broadcast the buffers before evaluating, so
# that you score the model that you save. LayerNorm and GroupNorm don't mix samples, and need
# nothing.
#
# 4. Clipping a shard of the gradient
# -----------------------------------
# Clipping shrinks the gradient until its norm is within a limit. Under DDP every rank has the whole
# gradient, and that just works. Once a model is *sharded*, each rank holds a shard, and the norm of
# a shard is not the norm of the whole. Here each rank takes half of a real gradient.

LIMIT = 0.1
model = make_model()
whole = gradient(model, F.cross_entropy(model(inputs), labels))


def clip_shards(fixed: bool) -> Tensor:
    shard = nn.Parameter(torch.zeros_like(mine(whole)))
    shard.grad = mine(whole).clone()
    if fixed:
        squares = shard.grad.square().sum()
        dist.all_reduce(squares)
        nn.utils.clip_grads_with_norm_(shard, LIMIT, squares.sqrt())
    else:
        nn.utils.clip_grad_norm_(shard, LIMIT)
    return gather(shard.grad)


nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
compare("clipping by shard", clip_shards, flat(p.grad for p in model.parameters()))

# %%
# Each shard got a factor of its own, so the update was too long and pointed elsewhere. Add up the
# squares over the ranks first. FSDP2's gradients know that they are shards (:lesson:`fsdp`), and
# there ``clip_grad_norm_`` does this itself. Gradients that are plain tensors, as in the stages of
# a pipeline, leave it to you.
#
# Five more
# ---------
# **The same epoch, again and again.** ``DistributedSampler`` seeds each shuffle with the number of
# the epoch, which stays at zero until you call ``set_epoch``. The ``DataLoader`` won't call it for
# you (:lesson:`data_and_evaluation`).
#
# **One seed for everything.** ``torch.manual_seed(0)`` at the top of a script runs on every rank,
# so every rank draws the same dropout masks, crops and noise. Build the model from a shared seed,
# then add the rank to it. Leave the *sampler's* seed the same everywhere.
#
# **A mean of means.** DDP gives each rank's gradient the same weight, so a token counts for more on
# a rank that has few. Sum the loss, divide by the tokens of *all* ranks, and multiply by the number
# of ranks. Accumulation has the same trap, between micro-batches (:lesson:`batch_size`).
#
# **A test set with extras.** ``DistributedSampler`` repeats samples until all ranks have equally
# many, which corrupts the score. Deal them out with no padding, and reduce a sum and a count
# (:lesson:`data_and_evaluation`). That is safe as long as the loop over a share holds no
# collective. A sharded model's does, and :lesson:`port_your_script` has the recipe for that.
#
# **A loop over a set.** The order of a set of strings follows their hashes, which each new Python
# interpreter seeds at random. If ranks all-reduce their metrics in those orders, the tensors fit
# and nothing hangs, but unrelated numbers are added together. Sort the names. On Linux ``launch``
# forks its ranks from one interpreter, so this bug passes here and fails under ``torchrun``.
#
# The habit that catches them all
# -------------------------------
# None of these raises an error, and no tolerance needed tuning to tell a bug from its fix. So
# before a long run, and after any change to how the work is split, **compare two ranks with one
# process**:
#
# - Shrink the model, use float64, and keep the global batch the same. In float32 or bfloat16,
#   rounding grows with every step and can hide a small bug.
# - Compare gradients or changes of the weights, on every rank. The loss can be right while they
#   are wrong. Use SGD, because Adam all but cancels a gradient that is wrong by a constant factor.
# - Make the data awkward: unequal lengths, a size that doesn't divide, a second epoch, a limit low
#   enough to clip. With tidy data, four of these nine bugs pass.
# - Write the reference as plain PyTorch. Your own script on one rank would forget ``set_epoch``
#   just as it does on two.
# - Turn randomness off for the comparison, and test separately that it differs between ranks.
# - Run it once with the launcher of the real job, for the loop over a set.
#
# Next, :lesson:`testing_on_any_device` turns this habit into a test suite.
# :doc:`everyrank compare </compare>` applies it to a whole script.
#
# Exercise
# --------
# Here is a tenth. Reinforcement learning often standardises the rewards of a batch, with
# ``(x - x.mean()) / x.std(correction=0)``. On several ranks that line runs, and uses the wrong
# mean. Write the distributed version. Ranks may hold different numbers of rewards.


def standardize(x: Tensor) -> Tensor:
    """This rank's values, standardized by the mean and deviation of all ranks' values."""
    raise NotImplementedError


# %%
# The check follows the habit: awkward shares, on two ranks and on three, and one process for the
# answer.


def test_standardize() -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    rewards = torch.arange(12, dtype=torch.float64, device=current_device()).square()
    expected = (rewards - rewards.mean()) / rewards.std(correction=0)
    for each in (12 // ranks, 3):
        shares = [each] * (ranks - 1) + [12 - each * (ranks - 1)]
        got, wanted = standardize(rewards.split(shares)[rank].clone()), expected.split(shares)[rank]
        assert got.shape == wanted.shape, "the result isn't as long as this rank's share"
        error = (got - wanted).abs().max()
        assert error < 1e-9, f"with shares of {shares}, a value is off by {error:.2g}"


check(test_standardize)

# %%
# .. dropdown:: Solution
#
#    Reduce sums and counts, and divide afterwards. A second round, about the true mean, avoids
#    subtracting one large square from another.
#
#    .. code-block:: python
#
#       def standardize(x: Tensor) -> Tensor:
#           sums = torch.stack([x.sum(), x.new_tensor(x.numel())])
#           dist.all_reduce(sums)
#           total, count = sums
#           centred = x - total / count
#           squares = centred.square().sum()
#           dist.all_reduce(squares)
#           return centred / (squares / count).sqrt()
#
# .. dropdown:: A plausible wrong answer
#
#    This is a mean of means. It passes with equal shares, and fails with unequal ones.
#
#    .. code-block:: python
#
#       def standardize(x: Tensor) -> Tensor:
#           moments = torch.stack([x.mean(), x.square().mean()])
#           dist.all_reduce(moments)
#           mean, mean_square = moments / dist.get_world_size()
#           return (x - mean) / (mean_square - mean**2).sqrt()
