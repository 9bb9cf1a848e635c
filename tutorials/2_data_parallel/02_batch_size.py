"""
Batch size and learning rate
============================

Your script says ``batch_size=32``, and it now runs on eight devices. What is the batch size? How
small may it be, and does the learning rate still fit?

You will take steps larger than memory allows, keep the gradient right when the ranks' shares are
unequal or even empty, and find how far the learning rate can grow. Read :lesson:`ddp_basics` first.
"""

# %%
# The script, in micro-batches
# ----------------------------
# The *per-rank batch* is what a ``DataLoader`` means by ``batch_size``. The *global batch* is all
# the samples behind one optimizer step, on all ranks, and it decides what the model learns.
#
# A device's memory limits only how many samples pass through the model at once. So a rank can cut
# its batch into *micro-batches*, and let their gradients add up in ``.grad`` before the optimizer
# steps. This is *gradient accumulation*, here in the script of :lesson:`ddp_basics`:

from everyrank import examples

examples.show("ladder/ddp_accumulate.py", since="ladder/ddp.py")

# %%
# Two ranks each take four micro-batches of two passages. That makes the 16 of one device, and so
# the script prints one device's losses. In general:
#
#    global batch = micro-batch size * micro-batches per step * world size

output = examples.show_run("torchrun --standalone --nproc-per-node 2 ddp_accumulate.py")
assert examples.losses(output) == examples.one_device_losses()

# %%
# The global batch decides the gradient
# -------------------------------------
# The script's optimizer, Adam, takes nearly the same step from a gradient of any scale, so equal
# losses can hide a wrong factor. We will compare the gradients themselves, on a linear regression.
# ``step`` deals each rank the number of samples that ``sizes`` gives it. Predict: which of the four
# runs below have the same gradient?

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from everyrank import check, current_device, figures, launch

torch.manual_seed(1)
inputs = torch.randn(1920, 8) * torch.linspace(0.3, 2, 8)  # (samples, features)
targets = inputs.sum(dim=1, keepdim=True) + 0.1 * torch.randn(1920, 1)


def make_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Linear(8, 1, bias=False)


def make_ddp() -> DistributedDataParallel:
    return DistributedDataParallel(make_model().to(current_device()))


def gradient_of(model: nn.Module) -> Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def one_process(samples: slice | Tensor) -> Tensor:
    """The gradient of the mean loss over these samples."""
    model = make_model()
    mse_loss(model(inputs[samples]), targets[samples]).backward()
    return gradient_of(model)


def my_samples(sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    start = sum(sizes[: dist.get_rank()])
    share = slice(start, start + sizes[dist.get_rank()])
    return inputs[share].to(current_device()), targets[share].to(current_device())


def step(sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    ddp, (x, y) = make_ddp(), my_samples(sizes)
    loss = mse_loss(ddp(x), y)
    loss.backward()
    return loss.detach(), gradient_of(ddp)


# We ask for the CPU, because a lone rank would get Apple's GPU, which has no collectives.
for sizes in ([12], [6, 6], [4, 4, 4], [12, 12, 12]):
    for _, gradient in launch(step, sizes, world_size=len(sizes), device="cpu"):
        assert_close(gradient, one_process(slice(sum(sizes))))
    print(f"per rank {sizes!s:12}  the gradient of one process with a batch of {sum(sizes)}")

# %%
# The first three are one computation, divided in three ways. The last is what you get by starting
# an unchanged script on three ranks: DDP never splits its input, so the global batch has tripled.
#
# Where no_sync goes
# ------------------
# DDP would all-reduce in every micro-batch's ``backward()``, though only the last result is used.
# Its ``no_sync()`` context turns that off. The last micro-batch stays outside it, and its
# all-reduce averages all that has accumulated.
#
# Put the forward and the backward pass in one block, as the script does. Wrapping ``backward()``
# alone looks right, gives the right gradient, and saves nothing: DDP decides in the *forward* pass
# whether the backward pass will communicate.
#
# Unequal shares
# --------------
# The script refuses a batch that doesn't divide evenly, and this is why. Say that rank :math:`r` of
# :math:`N` has :math:`b_r` samples, whose mean gradient is :math:`g_r`. Then
#
# .. math::
#
#    \text{DDP computes} \quad \frac{\sum_r g_r}{N}
#    \qquad \text{and one process} \quad \frac{\sum_r b_r g_r}{\sum_r b_r}
#
# They agree when the shares are equal. With shares of 8, 3 and 1, DDP gives the lone sample a
# weight of 1/3 in place of 1/12. A rank can even get nothing, if you split an epoch's last batch
# yourself. Predict: with two samples on three ranks, do we get an error, a hang, or NaN weights?

for sizes in ([8, 3, 1], [1, 1, 0]):
    losses, gradients = zip(*launch(step, sizes, world_size=3), strict=True)
    each = [one_process(share) for share in torch.arange(sum(sizes)).split(sizes) if len(share)]
    assert_close(gradients, [sum(each) / 3] * 3)
    assert losses[2].isnan() == (sizes[2] == 0)
    expected = one_process(slice(sum(sizes)))
    error = (gradients[0] - expected).norm() / expected.norm()
    print(f"per rank {sizes}: the gradient is off by {error:.0%}, rank 2's loss is {losses[2]:.1f}")

# %%
# None of them. The mean of no losses is NaN, which will spoil your logs, but the gradient is a sum
# over no samples, which is zero. DDP averages that zero in, which leaves 2/3 of the right gradient.
#
# Don't answer with ``if len(x) == 0: continue``. The all-reduce is inside ``backward()``, so the
# others would wait for this rank, or be paired with its *next* step (see :lesson:`hangs`). Run the
# empty batch through the model. If your model can't take one, as when it calls
# ``x.view(len(x), -1)``, run a dummy sample and multiply its loss by zero.
#
# Counting samples, or tokens
# ---------------------------
# A language model's loss is a mean over tokens. If sequences differ in length, the shares are
# unequal even when the batch sizes are equal, between micro-batches as well as between ranks.
#
# The cure is the same for samples and for tokens. *Sum* the losses, multiply by :math:`N` to undo
# DDP's division, and divide by the count over the whole step. Counting costs an all-reduce of one
# number, and the NaN goes away too. You don't know the count until the last micro-batch is loaded,
# but a gradient is linear in the loss, so the division can wait.


def weighted_step(lengths: list[list[int]]) -> Tensor:
    """``lengths`` has the size of each micro-batch of each rank."""
    ddp, (x, y) = make_ddp(), my_samples([sum(row) for row in lengths])
    mine = lengths[dist.get_rank()]
    count = torch.tensor(0, device=current_device())
    for number, (xs, ys) in enumerate(zip(x.split(mine), y.split(mine), strict=True), 1):
        with ddp.no_sync() if number < len(mine) else nullcontext():
            mse_loss(ddp(xs), ys, reduction="sum").backward()
        count += len(xs)

    dist.all_reduce(count)
    for parameter in ddp.parameters():
        if parameter.grad is not None:  # A frozen or unused parameter has none.
            parameter.grad *= dist.get_world_size() / count
    return gradient_of(ddp)


for lengths in ([[8], [3], [1]], [[1], [1], [0]], [[9, 2, 7], [1, 3, 2]]):
    for gradient in launch(weighted_step, lengths, world_size=len(lengths)):
        assert_close(gradient, one_process(slice(sum(map(sum, lengths)))))
    print(f"micro-batches of {lengths}: one process's gradient")

# %%
# Scale before you clip the gradient. In float16, where a large sum can overflow, count first and
# scale the loss instead.
#
# All of this holds for models that treat each sample by itself. BatchNorm doesn't: it sees one
# micro-batch of one rank, so the way you divide the batch changes the result
# (:lesson:`silent_bugs`).
#
# The learning rate
# -----------------
# Usually you add ranks and keep the per-rank batch, so that each device stays busy. Three times the
# global batch then leaves a third of the steps in an epoch. And since DDP *averages* the gradients,
# each step moves the weights no further than before.
#
# The *linear scaling rule* makes up for that: let the learning rate grow as much as the batch. If
# the gradient changes little over three small steps of SGD, they add up to one step on all their
# samples at three times the rate. Only the global batch matters, so one process can try it, with
# one epoch of the same data in every run.


def curve(batch: int, lr: float) -> tuple[Tensor, Tensor]:
    """The samples seen, and the loss on all data, at the start and after each step."""
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    losses = [mse_loss(model(inputs), targets).item()]
    for x, y in zip(inputs.split(batch), targets.split(batch), strict=True):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        optimizer.step()
        losses.append(mse_loss(model(inputs), targets).item())
    return batch * torch.arange(len(losses)), torch.tensor(losses)


runs = [(4, 0.005), (12, 0.005), (12, 0.015), (240, 0.3)]
curves = {f"global batch {batch}, rate {lr}": curve(batch, lr) for batch, lr in runs}

baseline, unscaled, scaled, too_far = (losses for _, losses in curves.values())
assert unscaled[-1] > 2 * baseline[-1]
assert_close(scaled[-1], baseline[-1], rtol=0.1, atol=0)
assert too_far[-1] > too_far[0]

# %%

figures.show_curves(
    curves,
    reference="global batch 4, rate 0.005",
    xlabel="samples seen",
    ylabel="loss on all data (mean squared error)",
    yscale="log",
    title="Scaling the rate with the batch works, up to a point",
    alt="Loss against samples seen. With three times the batch, the loss falls more slowly at the "
    "old rate, and follows the original curve at three times the rate. With sixty times both, "
    "it rises.",
)

# %%
# At three times the batch, the rule reproduces the small batch's curve in a third of the steps. At
# sixty times, it fails outright. A larger batch takes noise out of the gradient, but does nothing
# about the *curvature* of the loss, its largest second derivative in any direction. In that
# direction the gradient is the curvature times the distance to the minimum, so a step at the rate
# :math:`\eta` multiplies the distance by :math:`1 - \eta \times \text{curvature}`. Above a rate of
# 2 divided by the curvature, the distance grows, however large the batch.
#
# A network's curvature changes as it trains, so you find its limit by trying. Large-batch recipes
# also *warm up*: they raise the rate gradually over the first steps, when gradients change fastest.
# And the argument above is for SGD. With Adam, tune the rate again. The only change that needs no
# tuning is one that keeps the global batch as it was, as accumulation does on fewer devices.
#
# So the global batch is the number to report, and to hold fixed in a comparison. Next,
# :lesson:`data_and_evaluation` decides which samples each rank gets.
#
# In depth: how small can a batch be?
# -----------------------------------
# DDP's documentation used to say: "The batch size should be larger than the number of GPUs used
# locally." In 2019 a contributor `asked <https://github.com/pytorch/pytorch/pull/16010>`_ whether
# the GPUs of other machines shouldn't count too, and, having one GPU, couldn't try it. We can,
# because DDP treats a rank on this machine and a rank on another alike. Give three ranks a batch of
# one each. That breaks the rule whether you count a rank's own device or all three.

for _, gradient in launch(step, [1, 1, 1], world_size=3):
    assert_close(gradient, one_process(slice(3)))
print("One sample on each of three ranks: the gradient of a batch of 3.")

# %%
# So other ranks' devices don't count. The rule belonged to a mode that DDP no longer has, in which
# one process drove all the GPUs of its machine. Like ``DataParallel``, whose documentation still
# has the rule, that process cut its input into a chunk for each of *its own* GPUs: hence "locally".
# Too few samples made too few chunks, and left a GPU idle. Even then it was
# `advice against waste <https://github.com/pytorch/pytorch/issues/9105>`_, and no requirement.
# Today, DDP raises a ``ValueError`` if ``device_ids`` names more than one device.
#
# The contributor had a point about the *global* batch, though: below the world size, it leaves a
# rank empty, as we saw. And on an accelerator a very small per-rank batch is correct but slow,
# because the all-reduce carries the same bytes however few samples there were.
#
# Exercise
# --------
# Would a larger batch help? If the ranks' own gradients :math:`g_r` nearly agree, more samples
# would only repeat them. If they scatter widely about their mean :math:`g`, there is noise left to
# average away. Measure the scatter, and return the same number on every rank:
#
# .. math::
#
#    \frac{1}{N} \sum_r \frac{\| g_r - g \|^2}{\| g \|^2}
#
# For two ranks with gradients of 1 and 3, the mean is 2 and the scatter is 1/4.


def gradient_noise(ddp: DistributedDataParallel, x: Tensor, y: Tensor) -> float:
    """The scatter of the ranks' gradients of ``mse_loss``. ``ddp`` has no gradients yet."""
    raise NotImplementedError


# %%
# The check gives each rank four samples, and then forty, on two ranks and on three.


def test_gradient_noise() -> None:
    ranks = dist.get_world_size()
    for size in (4, 40):
        each = torch.stack([one_process(share) for share in torch.arange(ranks * size).split(size)])
        expected = each.var(dim=0, correction=0).sum() / each.mean(dim=0).norm() ** 2
        got = gradient_noise(make_ddp(), *my_samples([size] * ranks))
        assert got > 1e-6, "the noise is 0: were the gradients already averaged when you read them?"
        assert abs(got / expected - 1) < 1e-3, f"the noise is {got:.3f}, not {expected:.3f}"


check(test_gradient_noise)

# %%
# .. dropdown:: Solution
#
#    Under ``no_sync()``, a rank keeps its own gradient. One all-reduce finds the mean, and a second
#    adds up the distances from it.
#
#    .. code-block:: python
#
#       def gradient_noise(ddp: DistributedDataParallel, x: Tensor, y: Tensor) -> float:
#           with ddp.no_sync():
#               mse_loss(ddp(x), y).backward()
#           mine = gradient_of(ddp)
#           mean = mine / dist.get_world_size()
#           dist.all_reduce(mean)
#           scatter = (mine - mean).square().sum() / dist.get_world_size()
#           dist.all_reduce(scatter)
#           return (scatter / mean.square().sum()).item()
#
# .. dropdown:: A plausible wrong answer
#
#    By the time that ``backward()`` returns, DDP has replaced each rank's gradient with the mean,
#    and no scatter is left.
#
#    .. code-block:: python
#
#       def gradient_noise(ddp: DistributedDataParallel, x: Tensor, y: Tensor) -> float:
#           mse_loss(ddp(x), y).backward()
#           mine = gradient_of(ddp)
#           mean = mine / dist.get_world_size()
#           dist.all_reduce(mean)
#           scatter = (mine - mean).square().sum() / dist.get_world_size()
#           dist.all_reduce(scatter)
#           return (scatter / mean.square().sum()).item()
