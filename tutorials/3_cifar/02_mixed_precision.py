"""
Mixed precision
===============

Sixteen-bit numbers halve the memory of activations and, on an accelerator, multiply matrices
several times faster. What do they break, and what must the ranks agree on to repair it?

Training in float16 takes two additions to a DDP script: ``autocast`` and a ``GradScaler``. You will
see why it needs both, and why an overflow on one rank is harmless under DDP and corrupts a run
whose gradients are sharded. Read :lesson:`ddp_basics` and :lesson:`collectives` first.
"""

# %%

from everyrank import examples

examples.show("ladder/ddp_float16.py", since="ladder/ddp.py")

# %%

output = examples.show_run("torchrun --standalone --nproc-per-node 2 ddp_float16.py")

# %%
# Many CPUs only emulate 16-bit arithmetic, slowly, so a CPU's speed says nothing about a GPU's. But
# the losses should be those of one device in float32, to about the three decimals that we kept.

import torch
from torch.testing import assert_close

in_float32 = examples.one_device_losses()
assert_close(examples.losses(output), in_float32, rtol=0, atol=2e-3)
print("In float32:", *(f"{loss:.4f}" for loss in in_float32))

# %%
# For bfloat16, change the format in ``autocast``, and leave out the scaler.
#
# Two ways to spend sixteen bits
# ------------------------------
# A floating-point number has a sign, an *exponent*, which sets its range, and a *fraction*, which
# sets its precision. float16 has 5 bits of exponent and 10 of fraction. bfloat16 keeps the 8
# exponent bits of float32, which leaves 7 for the fraction.
#
# A number too small for its format becomes zero, which is *underflow*. One too large becomes
# infinity, which is *overflow*. And a change of less than half the gap between neighbouring
# numbers is rounded away. Predict what a thousand updates of 0.0001 do to a weight of 1.

print(f"{'':16}{'smallest':>10}{'largest':>10}{'gap at 1':>10}{'weight':>8}")
for dtype in (torch.float32, torch.float16, torch.bfloat16):
    weight = torch.ones((), dtype=dtype)
    for _ in range(1000):
        weight += 1e-4
    assert (weight == 1) == (dtype != torch.float32)
    info = torch.finfo(dtype)
    smallest = info.smallest_normal * info.eps
    print(f"{dtype!s:16}{smallest:10.1e}{info.max:10.1e}{info.eps:10.1e}{weight:8.2f}")

# %%
# Autocast
# --------
# That is why the precision is *mixed*: the weights and the optimizer stay in float32, and only the
# forward and backward passes use 16 bits. Inside ``torch.autocast``, matrix products and
# convolutions cast their inputs down, while delicate operations such as losses cast theirs up.
# Call ``backward()`` outside it: each operation's gradient reuses the format of its forward pass.
#
# Underflow
# ---------
# A weight's gradient is float32, so it is tempting to think that it is safe. But it was *computed*
# in float16, and converted afterwards. This matters when gradients are small, and a mean over a
# large batch makes them small: a language model's step averages over millions of tokens. We take a
# smaller model, treat its samples as part of such a batch, and look at the gradient that reaches
# the hidden layer.

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from everyrank import check, current_device, figures, launch, record

torch.manual_seed(0)
inputs = torch.randn(64, 16)  # (batch, features)
labels = (inputs @ torch.randn(16, 10)).argmax(dim=1)


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 10))


SHARE = 64 / 2**22  # Our 64 samples, in a batch of about four million.


def hidden_gradient(dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    model = make_model()
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        hidden = model[:2](inputs)
        loss = cross_entropy(model[2](hidden), labels) * SHARE
    (gradient,) = torch.autograd.grad(loss * scale, hidden)
    return gradient.float().flatten() / scale


exact = hidden_gradient(torch.float32)
lost = (hidden_gradient(torch.float16) == 0).float().mean()
assert lost > 0.5 and exact.all()
print("In float32 no element of this gradient is zero. In float16, most are.")

# %%
# Nothing raised an error. The layers below would simply learn little, or nothing.
#
# The cure is *loss scaling*. Multiply the loss by a large number, and by the chain rule every
# gradient is multiplied by it too. Divide it out once the gradients are in float32. A power of
# two changes only the exponent, so it adds no rounding of its own. Which one should it be?


def error(value: Tensor, truth: Tensor) -> float:
    return ((value - truth).norm() / truth.norm()).item()


fp16, bf16 = (
    torch.tensor([error(hidden_gradient(dtype, 2.0**power), exact) for power in range(45)])
    for dtype in (torch.float16, torch.bfloat16)
)
assert fp16[0] > 0.5 and fp16[16] < bf16[16] < 0.01 and not fp16[-1].isfinite()
assert_close(bf16, bf16[0].expand_as(bf16))

# %%

figures.show_curves(
    {"float16, until it overflows": fp16, "bfloat16": bf16},
    xlabel="loss scale (power of two)",
    ylabel="relative error of the gradient",
    yscale="log",
    title="float16 needs the right scale; bfloat16 needs none",
    alt="Gradient error against loss scale. The error of float16 falls from near 1 to a floor, "
    "stays there, and ends in overflow. That of bfloat16 is a flat line above that floor.",
)

# %%
# With a good scale, float16 is the more precise of the two. bfloat16 is coarser, but it has the
# range of float32 and needs no scale, which is why it is the usual choice on hardware that has it.
#
# GradScaler finds the scale
# --------------------------
# Any scale on the flat part of that curve will do, but the flat part moves as the gradients do, and
# only its upper end shows itself, by an overflow. So ``GradScaler`` stays just below it.
# ``step`` unscales the gradients, and skips the update unless all are finite. ``update`` halves the
# scale after a skip, and doubles it after 2,000 good steps.
#
# A few skipped steps are the price of the search, and no cause for alarm. To clip gradients, call
# ``scaler.unscale_(optimizer)`` first, or you clip the scaled ones. A checkpoint needs
# ``scaler.state_dict()`` too.
#
# When only one rank overflows
# ----------------------------
# Each rank has its own data and its own scaler, and nothing in the script makes the scalers talk.
# Do they agree? To find out, we plant one infinity in rank 1's gradient, in the very first element.

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector


def my_share(batch: Tensor) -> Tensor:
    return batch.chunk(dist.get_world_size())[dist.get_rank()].to(current_device())


def overflow_on_rank_1(gradient: Tensor) -> Tensor:
    gradient = gradient.clone()
    if dist.get_rank() == 1:
        gradient[0, 0] = torch.inf
    return gradient


def bad_backward(model: nn.Module) -> torch.amp.GradScaler:
    next(model.parameters()).register_hook(overflow_on_rank_1)
    scaler = torch.amp.GradScaler(current_device().type, init_scale=1024)
    with torch.autocast(current_device().type, torch.float16):
        loss = cross_entropy(model(my_share(inputs)), my_share(labels))
    scaler.scale(loss).backward()
    return scaler


def try_to_step(scaler: torch.amp.GradScaler, parameters: list[nn.Parameter]) -> str:
    scaler.step(torch.optim.SGD(parameters, lr=0.5))
    scaler.update()
    return "skipped" if scaler.get_scale() < 1024 else "stepped"


def with_ddp() -> str:
    ddp = DistributedDataParallel(make_model().to(current_device()))
    return try_to_step(bad_backward(ddp), list(ddp.parameters()))


verdicts = launch(with_ddp)
assert verdicts == ["skipped", "skipped"]
print("DDP, by rank:", verdicts)

# %%
# A sum that includes an infinity is not finite. DDP's all-reduce hands that sum to every rank
# before any scaler looks, so they all judge the same numbers and reach the same verdict.
#
# Now *shard* the gradients, as :lesson:`zero_from_scratch` will to save memory. A reduce-scatter
# leaves each rank only its own shard of the sum, and each rank updates only that shard of the
# weights. (We assume that every parameter has a gradient.) Predict: which rank skips?


def with_shards(agree: bool) -> str:
    model, ranks = make_model().to(current_device()), dist.get_world_size()
    scaler = bad_backward(model)
    flat = parameters_to_vector(model.parameters()).detach()
    gradient = parameters_to_vector(p.grad for p in model.parameters())
    shard = nn.Parameter(flat.chunk(ranks)[dist.get_rank()])
    shard.grad = torch.empty_like(shard)
    dist.reduce_scatter_single(shard.grad, gradient / ranks)
    if agree:
        overflowed = (~shard.grad.isfinite()).any().float()
        dist.all_reduce(overflowed, op=dist.ReduceOp.MAX)
        shard.grad.masked_fill_(overflowed > 0, torch.inf)  # So that this scaler sees it too.
    return try_to_step(scaler, [shard])


verdicts = launch(with_shards, False)
assert verdicts == ["skipped", "stepped"]
print("Sharded, by rank:", verdicts)

# %%
# Rank 1 overflowed, but the infinity landed in rank 0's shard. Half of the model took the step and
# half did not. Worse, the scales now differ, so every later reduce-scatter adds gradients in
# different units, and no rank divides by the right number. Nothing crashes.
#
# The fix is the ``agree`` branch: one more all-reduce, of a single flag.

verdicts = launch(with_shards, True)
assert verdicts == ["skipped", "skipped"]
print("Sharded, with the flag:", verdicts)

# %%
# DeepSpeed reduces such a flag in every float16 step when it shards. With ``fully_shard``,
# PyTorch's own sharding, known as FSDP2 (:lesson:`fsdp`), gradients are ``DTensor`` objects that
# know they are shards, and the ordinary ``GradScaler`` gets the flag reduced for it. You need such
# a flag wherever ranks own different parameters, as in :lesson:`mixture_of_experts` and
# :lesson:`pipeline_parallel`.
#
# In depth: the precision of the reduction
# ----------------------------------------
# Under DDP with autocast, gradients are float32, and so is their all-reduce: mixed precision saves
# no traffic. FSDP2 can instead cast the weights themselves for the forward and backward passes,
# with the ``param_dtype`` of its ``MixedPrecisionPolicy``. Then the gradients are summed in that
# format too, at half the bytes, unless you ask for another with ``reduce_dtype``.
#
# On two ranks that costs one more rounding. But a reduction around a ring
# (:lesson:`ring_all_reduce`) adds one rank's gradient at a time and rounds after each, and a large
# running sum swallows small terms just as our weight swallowed its updates. We can replay those
# additions here, for more ranks than we could start.

torch.manual_seed(0)
contributions = (1 + torch.randn(1024, 4096)).bfloat16()  # (ranks, elements): signal plus noise

drift = {}
for ranks in (2, 16, 128, 1024):
    total = torch.zeros(4096, dtype=torch.bfloat16)
    for contribution in contributions[:ranks]:
        total += contribution
    drift[ranks] = error(total.float(), contributions[:ranks].float().sum(dim=0))
    print(f"{ranks:5} ranks: a bfloat16 sum is off by {drift[ranks]:.1%}")
assert drift[1024] > 10 * drift[2]

# %%
# A backend that reduces along a tree rounds fewer times than this. Still, the error grows with the
# job, so a small test won't show it. Set ``reduce_dtype=torch.float32`` unless you have measured
# that the network is your limit.
#
# Next, :lesson:`zero_from_scratch` shards the optimizer, the gradients and the weights.
#
# Exercise
# --------
# Average a float32 gradient over the ranks while sending it as float16. Its elements may be far too
# small for float16, or far too large. You may all-reduce single numbers in float32.


def mean_through_float16(gradient: Tensor) -> Tensor:
    """The mean of all ranks' ``gradient``, in float32."""
    raise NotImplementedError


# %%
# The check gives two ranks, then three, gradients of different sizes, and records what they send.


def test_mean_through_float16() -> None:
    pattern = torch.linspace(-2, 0, 1000, device=current_device())
    factors = [2, 7, 6][: dist.get_world_size()]
    for size in (1e-12, 1e12):
        with record() as timeline:
            mean = mean_through_float16(pattern * size * factors[dist.get_rank()])
        sent = sum(call.bytes for call in timeline.collectives(rank=dist.get_rank()))
        assert 2000 <= sent < 2100, f"it sent {sent:,} bytes for 1,000 numbers"
        assert mean.isfinite().all(), f"for gradients near {-size}, the mean is not finite"
        assert mean.any(), f"gradients near {-size} underflowed"
        off = error(mean / size, pattern * sum(factors) / len(factors))
        assert off < 0.001, f"the mean is off by {off:.1%}, which is more than float16's rounding"


check(test_mean_through_float16)

# %%
# .. dropdown:: Solution
#
#    Agree on the largest element of any rank, and make that the unit.
#
#    .. code-block:: python
#
#       def mean_through_float16(gradient: Tensor) -> Tensor:
#           unit = gradient.abs().max().clamp(min=torch.finfo(torch.float32).tiny)
#           dist.all_reduce(unit, op=dist.ReduceOp.MAX)
#           total = (gradient / unit).half()
#           dist.all_reduce(total)
#           return total.float() / dist.get_world_size() * unit
#
# .. dropdown:: A plausible wrong answer
#
#    Each rank picks the unit that suits its own gradient. Nothing overflows, but the sum mixes
#    units, like the two scalers that disagreed.
#
#    .. code-block:: python
#
#       def mean_through_float16(gradient: Tensor) -> Tensor:
#           unit = gradient.abs().max()
#           total = (gradient / unit).half()
#           dist.all_reduce(total)
#           return total.float() / dist.get_world_size() * unit
