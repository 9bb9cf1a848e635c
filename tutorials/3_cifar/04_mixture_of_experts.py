"""
Mixture of experts
==================

A mixture of experts has many times the weights of an ordinary layer, yet does hardly more work for
each input. How do you keep all its experts in use, and spread them over devices without changing
the gradients? Read :lesson:`ddp_basics` and :lesson:`collectives` first.
"""

# %%
# The script
# ----------
# A *token* is one input vector: a word in a language model, or an image's features in a
# classifier. An *expert* is a small network. The *router*, a linear layer, gives every token a
# probability for each expert, and the token goes to the likeliest one only.
#
# Experts are most of the weights, so we don't copy them. In *expert parallelism* each rank has its
# own share of the batch and a replica of the router, as in DDP, but only some of the experts. This
# is the layer behind DeepSpeed's ``MoE``, in the design of the
# `Switch Transformer <https://arxiv.org/abs/2101.03961>`_ (Fedus, Zoph and Shazeer, 2021). The
# sections below take it apart.

from everyrank import examples

examples.show("expert_parallel.py")

# %%

printed = examples.show_run("torchrun --standalone --nproc-per-node 2 expert_parallel.py")

# %%
# Routing
# -------
# Nothing makes the router's choices even, but devices like tensors of a fixed shape. So each expert
# has a fixed number of *slots*, its *capacity*: an even share of the tokens, times a *capacity
# factor*. Tokens take the slots in order, and one that finds its expert full is *dropped*.
#
# ``forward`` packs the tokens into one buffer with a row of slots for each expert, runs the
# experts, and puts each answer back in its token's place. It scales the answer by the router's
# probability. A choice has no gradient, so that product is the router's only way to learn from the
# task. Here is the same thing one token at a time, for a layer that has all the experts.

import math

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

from everyrank import check, current_device, figures, launch, record, span

script = examples.load("expert_parallel.py")
EXPERTS, WIDTH, STEPS, BATCH = script.EXPERTS, script.WIDTH, script.STEPS, script.BATCH
inputs, targets = script.make_data()

layer, tokens = script.Mixture(), inputs[0, :24]
outputs, routing = layer(tokens)
capacity, queues = math.ceil(script.CAPACITY_FACTOR * len(tokens) / EXPERTS), [0] * EXPERTS
for token, output in zip(tokens, outputs, strict=True):
    probability, choice = layer.router(token).softmax(dim=0).max(dim=0)
    queues[choice] += 1
    answer = layer.experts[choice](token) if queues[choice] <= capacity else 0
    assert_close(output, token + probability * answer)

assert not routing.kept.all() and torch.equal(outputs[~routing.kept], tokens[~routing.kept])
print(f"{len(tokens)} tokens, and {capacity} slots for each expert")
print(f"queues of {queues}: {(~routing.kept).sum()} dropped")

# %%
# A dropped token raises no error. It passes through unchanged, by the ``x +`` in the last line of
# ``forward``. An empty slot is computed like a full one. A higher capacity factor buys fewer of
# the first with more of the second.
#
# Collapse, and the balancing loss
# --------------------------------
# An expert that gets more tokens learns faster, so the router sends it more still. One that gets
# none never improves. This is *collapse*. The usual cure is the Switch Transformer's second loss.
# An expert's *load* is the fraction of the tokens that chose it. For :math:`E` experts the loss is
#
# .. math::
#
#    E \sum_\text{experts} \text{load} \times \text{mean probability}
#
# Four even experts give :math:`4 \times (4 \times 0.25 \times 0.25) = 1`, and one that takes
# everything gives nearly 4. The load is a count and has no gradient. It acts as a price: the busier
# an expert, the harder its probability is pushed down.
#
# The script's task suits four experts: there are four kinds of token, equally common. They all
# share an offset, as the activations inside a network often do. We train it in one process, with
# and without that loss. This process takes the two ranks' shares one after another, because each
# rank fills its own slots. Predict: does the demand for balance make the task's own loss better or
# worse?

N = 2


def train(balance: float) -> tuple[Tensor, Tensor, Tensor]:
    layer = script.Mixture()
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)
    history = []
    for batch, wanted in zip(inputs, targets, strict=True):
        for x, y in zip(batch.chunk(N), wanted.chunk(N), strict=True):
            output, routing = layer(x)
            loss = mse_loss(output, y)
            ((loss + balance * routing.balancing_loss) / N).backward()
            history.append((routing.load, (~routing.kept).double().mean(), loss.detach()))
        optimizer.step()
        optimizer.zero_grad()
    columns = (torch.stack(column) for column in zip(*history, strict=True))
    loads, drops, losses = (column.unflatten(0, (STEPS, N)).mean(dim=1) for column in columns)
    return loads, drops, losses


histories = {"without": train(balance=0.0), "with": train(balance=script.BALANCE)}
ends = {name: [h[-20:].mean(dim=0) for h in history] for name, history in histories.items()}
for name, (load, drops, loss) in ends.items():
    busy = int((load > 0.02).sum())
    print(f"{name:7} balancing: {busy} experts in use, {drops:.0%} dropped, task loss {loss:.2f}")
assert ends["without"][0].min() < 0.02 and ends["with"][0].min() > 0.2
assert ends["with"][2] < ends["without"][2] / 2

# %%

fig, axes = figures.subplots(2, 2, figsize=(6.4, 4.4), sharex=True, sharey="row")
for (top, bottom), (name, (loads, drops, _)) in zip(axes.T, histories.items(), strict=True):
    top.stackplot(range(STEPS), 100 * loads.T, colors=["0.2", "0.85", "0.45", "0.68"])
    top.set(title=f"{name} the balancing loss", xlim=(0, STEPS - 1), ylim=(0, 100))
    bottom.plot(100 * drops, color="0.15", linewidth=1)
    bottom.set(xlabel="optimizer step")
axes[0, 0].set(ylabel="load, stacked (%)")
axes[1, 0].set(ylabel="tokens dropped (%)")
labels = [f"expert {e}" for e in range(EXPERTS)]
fig.legend(axes[0, 0].collections, labels, loc="outside lower center", ncols=EXPERTS)
fig.suptitle("Left alone, the router abandons experts")
figures.show(
    fig,
    alt="Load and dropped tokens during training. Without the balancing loss, experts vanish and "
    "many tokens are dropped. With it, four even bands form and almost none are.",
)

# %%
# The task's loss is better with it: the collapsed layer wastes experts, and never answers the
# tokens that it drops. It still trains without complaint, so log the load and the drops. The
# weight of the balancing loss needs tuning, since too much of it spreads tokens without regard to
# which expert suits them. The Switch Transformer uses 0.01.
#
# The tokens travel to the weights
# --------------------------------
# In an all-to-all (:lesson:`collectives`), every rank sends piece :math:`r` of its tensor to rank
# :math:`r`. Applied to the buffer of slots, it gives each rank everyone's slots for its own
# experts. A second exchange undoes the first. That brings the answers home, and it is also the
# whole backward pass: a gradient must go back to where its value came from. Autograd doesn't see
# ``dist.all_to_all_single``, so the script's ``AllToAll`` tells it. PyTorch has its own, the
# functional ``all_to_all_single``, but in a module that is still private,
# ``torch.distributed._functional_collectives``.
#
# This assumes that the ranks divide the experts, have equally many tokens, and all run the layer in
# both directions. An expert that nobody chose still runs, on empty slots, so no parameter is ever
# unused.
#
# We want the gradient of the *mean* of the ranks' losses. The router is a replica that has seen one
# rank's tokens, so ``average_gradients`` adds its gradients up and divides, as DDP does. An expert
# has already received gradients from every rank's tokens, through the all-to-all. Its sum is
# complete, and needs only the division. With that, the script's losses are those of one process.

every_25th = histories["with"][2][24::25].tolist()
assert examples.losses(printed) == [round(loss, 4) for loss in every_25th]

# %%
# Adam would hide a wrong scale, so we also compare the gradients of one step.


def backward(layer: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    x = x.clone().requires_grad_()  # as if there were layers before this one
    with span("forward"):
        output, routing = layer(x)
    with span("backward"):
        (mse_loss(output, y) + script.BALANCE * routing.balancing_loss).backward()
    return output.detach(), x.grad


def gradients(module: nn.Module) -> Tensor:
    return torch.cat([p.grad.flatten() for p in module.parameters()])


def my_share(batch: Tensor) -> Tensor:
    return batch.chunk(N)[dist.get_rank()].to(current_device())


def parallel_step() -> tuple[tuple[Tensor, Tensor], Tensor, Tensor]:
    layer = script.Mixture(dist.get_rank(), N).to(current_device())
    with span("step"):
        output_and_input_gradient = backward(layer, my_share(inputs[0]), my_share(targets[0]))
        script.average_gradients(layer)
    return output_and_input_gradient, gradients(layer.router), gradients(layer.experts)


with record() as timeline:
    results = launch(parallel_step, world_size=N)

whole = script.Mixture()
shares = zip(inputs[0].chunk(N), targets[0].chunk(N), strict=True)
expected = [backward(whole, x, y) for x, y in shares]
expert_gradients = (gradients(whole.experts) / N).chunk(N)

for rank, (output_and_input_gradient, router, experts) in enumerate(results):
    assert_close(output_and_input_gradient, expected[rank], rtol=0, atol=1e-12)
    assert_close(router, gradients(whole.router) / N, rtol=0, atol=1e-12)
    assert_close(experts, expert_gradients[rank], rtol=0, atol=1e-12)
print("Outputs, and the gradients of inputs, router and experts, equal one process's.")

in_shares = torch.cat([whole(x)[1].kept for x in inputs[0].chunk(N)])
differ = int((in_shares != whole(inputs[0])[1].kept).sum())
assert differ > 0
print(f"Routed as one batch, {differ} of {BATCH} tokens would change between kept and dropped.")

# %%
# So, unlike with plain DDP, the world size is part of the model: a token's fate depends on which
# tokens it queues with.
#
# Averaging the experts
# ---------------------
# The natural mistake is to wrap the layer in DDP like any other. Every rank has parameters of the
# same names and shapes, so nothing objects.

from torch.nn.parallel import DistributedDataParallel


def wrapped_in_ddp() -> tuple[Tensor, Tensor]:
    layer = script.Mixture(dist.get_rank(), N).to(current_device())
    backward(DistributedDataParallel(layer), my_share(inputs[0]), my_share(targets[0]))
    weights = nn.utils.parameters_to_vector(layer.experts.parameters()).detach()
    return weights, gradients(layer.experts)


first, *others = launch(wrapped_in_ddp, world_size=N)
for other in others:
    assert_close(other, first, rtol=0, atol=0)
assert not torch.allclose(first[1], expert_gradients[0], atol=1e-4)
print(f"No error, but only {EXPERTS // N} of the {EXPERTS} experts are different.")

# %%
# DDP takes each rank's first expert for a replica of the others' first. It overwrites them with
# rank 0's, and then averages their gradients, so they stay equal for ever. You pay for all the
# experts and have one rank's worth. Keep the experts out of DDP, but remember their division: with
# none, their gradients are too large by the number of ranks, which Adam hides and clipping by
# norm does not.
#
# What it costs
# -------------
# Tokens go out and answers come back, and then their gradients do the same: four all-to-alls for
# each such layer, or three if its input needs no gradient, as in the script. Each carries the whole
# buffer, empty slots included, and a rank keeps one piece in :math:`N` for itself.

capacity = math.ceil(script.CAPACITY_FACTOR * (BATCH // N) / EXPERTS)
buffer_bytes = EXPERTS * capacity * WIDTH * inputs.element_size()
for rank in range(N):
    for phase in ("forward", "backward"):
        calls = timeline.collectives(rank=rank, during=phase)
        assert [(call.name, call.bytes) for call in calls] == [("all_to_all", buffer_bytes)] * 2
    (reduced,) = timeline.collectives("all_reduce", rank=rank, during="step")
    assert reduced.bytes == whole.router.weight.nbytes

moved = sum(call.bytes for call in timeline.collectives("all_to_all", rank=0))
print(f"all-to-all: 4 x {buffer_bytes:,} bytes, of which {moved * (N - 1) // N:,} leave the rank")
print(f"all-reduce: {reduced.bytes:,} bytes, for the router alone")

# %%
# The buffer is the capacity factor times the size of a rank's tokens, rounded up. It doesn't grow
# with the number of experts or their size, which is the point of the method. But the layer can't
# go on until its tokens arrive, so this traffic is much harder to hide than DDP's.
#
# At scale
# --------
# - Large jobs exchange tokens within a small, well-connected group of ranks, and repeat that
#   group. DeepSpeed calls its size ``ep_size``. An expert then does have replicas, one in each
#   group. Its gradients are summed over those alone, and still divided by the number of all ranks.
# - Many models send each token to its best two or more experts, which multiplies the traffic.
# - *Dropless* layers have no capacity, and exchange pieces of unequal sizes. An uneven load then
#   costs time instead of tokens, because every rank waits for the busiest.
# - Each rank's experts are its own, so a checkpoint from rank 0 alone loses the rest.
#
# :lesson:`zero_from_scratch` saves memory the other way round, by moving weights to the data. Next,
# :lesson:`real_deepspeed` runs a config on the DeepSpeed library itself.
#
# Exercise
# --------
# Write the first half of a dropless layer: send every token to the rank that it names, with no
# padding. ``all_to_all_single`` takes the pieces' lengths as ``output_split_sizes`` and
# ``input_split_sizes``, but a rank doesn't know how many tokens are coming until it is told.


def send_tokens(tokens: Tensor, destination: Tensor) -> Tensor:
    """The tokens sent to this rank: rank 0's first, and each rank's in their original order."""
    raise NotImplementedError


# %%
# The check tries mixed destinations, and then a collapse in which rank 0 gets every token. It also
# runs on three ranks, so use ``dist.get_world_size()`` in place of ``N``.


def test_send_tokens() -> None:
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), current_device()
    tokens = torch.arange(7.0 * ranks, device=device).view(ranks, 7, 1).repeat(1, 1, WIDTH)
    mixed = (tokens[..., 0].long() % 3 + 1) % ranks  # (ranks, tokens)
    for destination in (mixed, torch.zeros_like(mixed)):
        with record() as timeline:
            got = send_tokens(tokens[rank], destination[rank])
        wanted = tokens[destination == rank]
        assert torch.equal(got, wanted), f"got {got[:, 0].tolist()}, not {wanted[:, 0].tolist()}"
        sent = sum(call.bytes for call in timeline.collectives(rank=rank))
        assert sent < 1.5 * tokens[rank].nbytes, "the collectives carry padding or others' tokens"


check(test_send_tokens, world_size=(N, 3))

# %%
# .. dropdown:: Solution
#
#    One small all-to-all for the counts, then one for the tokens. On an accelerator, ``tolist``
#    makes Python wait for the device, which fixed slots could avoid.
#
#    .. code-block:: python
#
#       def send_tokens(tokens: Tensor, destination: Tensor) -> Tensor:
#           going = torch.bincount(destination, minlength=dist.get_world_size())
#           coming = script.exchange(going).tolist()
#           received = tokens.new_empty(sum(coming), tokens.shape[1])
#           in_order = tokens[destination.argsort(stable=True)]
#           dist.all_to_all_single(received, in_order, coming, going.tolist())
#           return received
#
# .. dropdown:: A plausible wrong answer
#
#    All-to-all cuts its input into consecutive pieces. Without the sort, every rank gets the right
#    number of tokens, but not the right ones.
#
#    .. code-block:: python
#
#       def send_tokens(tokens: Tensor, destination: Tensor) -> Tensor:
#           going = torch.bincount(destination, minlength=dist.get_world_size())
#           coming = script.exchange(going).tolist()
#           received = tokens.new_empty(sum(coming), tokens.shape[1])
#           dist.all_to_all_single(received, tokens, coming, going.tolist())
#           return received
