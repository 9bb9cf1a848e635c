"""
Fully sharded data parallel
===========================

Your model and its optimizer no longer fit on one device. ``fully_shard`` promises to divide them
among the ranks, but where do you call it, and what does each choice cost in memory and traffic?

You will shard a transformer in three ways, then try the options that large models need. Each is
measured, and checked against one process. Read :lesson:`zero_from_scratch` and
:lesson:`groups_and_meshes` first.
"""

# %%
# The model
# ---------
# This part of the course trains ``everyrank.tiny.Transformer``, an ordinary module, to predict the
# next character of a text. Each character is a *token*, and the scores for the next one are its
# *logits*. The model has :math:`L` *blocks*, each an attention layer and an MLP (two linear
# layers), between an embedding and an output layer, ``head``. Its weights take :math:`W` bytes:
# :math:`B` in each block, and :math:`R` in the rest. One process gives the result to reproduce.

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.utils import parameters_to_vector as flat
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from everyrank import check, current_device, figures, launch, record, span, tiny

N, L = 4, 4
inputs, targets = tiny.text_batches(steps=2, batch_size=8, length=32)


def make_model() -> tiny.Transformer:
    torch.manual_seed(0)  # fully_shard broadcasts nothing, so the ranks must start out equal.
    return tiny.Transformer(width=64, depth=L, length=32)


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    # With the default eps, Adam magnifies the rounding errors of gradients near zero.
    return torch.optim.Adam(model.parameters(), eps=1e-5)


reference = make_model()
optimizer = make_optimizer(reference)
gradients = []  # For each step.
for x, y in zip(inputs, targets, strict=True):
    optimizer.zero_grad()
    last_loss = tiny.loss(reference(x), y)
    last_loss.backward()
    gradients.append([p.grad for p in reference.parameters()])
    optimizer.step()

W = sum(p.nbytes for p in reference.parameters())
B = sum(p.nbytes for p in reference.blocks["0"].parameters())
R = W - L * B
print(f"W = {W:,} bytes: {L} blocks of B = {B:,}, and R = {R:,}")

# %%
# Shard the blocks, then the root
# -------------------------------
# In *fully sharded data parallel*, FSDP, each of :math:`N` ranks keeps only some rows of each
# weight, its *shard*, and works on its own part of the batch. This is ZeRO's stage 3.
#
# Each call of ``fully_shard`` makes a *unit*: the module's parameters that no earlier call has
# taken. A unit is gathered by one collective just before its module runs, and freed after. So call
# it from the inside out, on each block and then on the whole model, the *root*, which takes the
# rest. This API is known as FSDP2. It replaces the class ``FullyShardedDataParallel``.


def shard(model: tiny.Transformer, mesh: DeviceMesh | None = None, **options: Any) -> nn.Module:
    mesh = mesh or init_device_mesh(current_device().type, (N,))
    for block in model.blocks.values():
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def mine(whole: Tensor) -> Tensor:
    return whole.detach().chunk(N)[dist.get_rank()].to(current_device(), copy=True)


def look() -> str:
    model = make_model()
    too_early = make_optimizer(model)
    weight = shard(model).head.weight
    before = weight.full_tensor()
    tiny.loss(model(mine(inputs[0])), mine(targets[0])).backward()
    too_early.step()
    assert torch.equal(weight.full_tensor(), before)
    make_optimizer(model).step()
    assert not torch.equal(weight.full_tensor(), before)
    return f"{tuple(weight.shape)}, {weight.placements}, {tuple(weight.to_local().shape)} here"


print("head.weight:", launch(look, world_size=N)[0])

# %%
# The model keeps its parameters' names, but each is now a new object, a ``DTensor``. Hence the
# first mistake, made above: an optimizer built before ``fully_shard`` holds the old parameters.
# It raises no error, and trains nothing. ``to_local()`` is this rank's shard. ``full_tensor()``
# all-gathers the whole, so every rank must call it.
#
# The mathematics fits in one ``autograd.Function``. To use a weight, a rank all-gathers its rows.
# The backward pass of that is a reduce-scatter, which gives each rank the mean gradient of its own
# rows. ``functional_call`` runs the model with the gathered weights in place of its own. We assume
# that :math:`N` divides the rows, and that every rank uses the same parameters.


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor) -> Tensor:
        whole = shard.new_empty(N * len(shard), *shard.shape[1:])
        dist.all_gather_single(whole, shard)
        return whole

    @staticmethod
    def backward(ctx: Any, whole: Tensor) -> Tensor:
        shard = whole.new_empty(len(whole) // N, *whole.shape[1:])
        dist.reduce_scatter_single(shard, whole.contiguous())
        return shard / N


def by_hand() -> None:
    model = make_model()
    shards = {name: mine(p).requires_grad_(p.requires_grad) for name, p in model.named_parameters()}
    weights = {name: Gather.apply(shard) for name, shard in shards.items()}
    logits = torch.func.functional_call(model, weights, mine(inputs[0]))
    tiny.loss(logits, mine(targets[0])).backward()
    assert_close([shard.grad for shard in shards.values()], [mine(g) for g in gradients[0]])


launch(by_hand, world_size=N)
print("Every rank has its own rows of one process's gradients.")

# %%
# This version has every weight whole at once, and makes two calls for each. The rest of FSDP is
# deciding which weights travel together, and when to free them.
#
# Units set the peak and the traffic
# ----------------------------------
# While a layer runs, its parameters are plain, whole tensors. A hook collects them, so that we can
# watch their storages fill and empty, before each layer and after each gradient.


@torch.no_grad()
def nbytes(tensors: list[Tensor | None]) -> int:
    local = [t.to_local() if isinstance(t, DTensor) else t for t in tensors if t is not None]
    return sum({s.data_ptr(): s.nbytes() for s in (t.untyped_storage() for t in local)}.values())


class Meter:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.shards, self.state = list(model.parameters()), optimizer.state
        self.whole: set[nn.Parameter] = set()
        self.held: list[int] = []
        self.most_gathered = 0
        for layer in model.modules():
            if not list(layer.children()):
                layer.register_forward_pre_hook(self.collect)

    def collect(self, layer: nn.Module, _: object) -> None:
        for weight in set(layer.parameters()) - self.whole:
            self.whole.add(weight)
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(self.measure)
        self.measure()

    def measure(self, *_: object) -> None:
        weights = [*self.shards, *self.whole]
        averages = [s[key] for s in self.state.values() for key in ("exp_avg", "exp_avg_sq")]
        self.held.append(nbytes([*weights, *(w.grad for w in weights), *averages]))
        self.most_gathered = max(self.most_gathered, nbytes(list(self.whole)))


# %%
# The training loop is that of one device. We report its last step, since Adam has no state before
# its first. ``run`` adds up the bytes of the whole tensors that rank 0 passed to each collective.


def train(model: nn.Module, exact: bool) -> tuple[list[int], int]:
    optimizer = make_optimizer(model)
    meter = Meter(model, optimizer)
    for step, (x, y) in enumerate(zip(inputs, targets, strict=True), 1):
        meter.held.clear()
        with span(f"step {step}"):
            optimizer.zero_grad()
            loss = tiny.loss(model(mine(x)).float(), mine(y))
            loss.backward()
            optimizer.step()
    meter.measure()

    dist.all_reduce(total := loss.detach())
    grads = flat([p.grad.full_tensor() for p in model.parameters()]).cpu()
    weights = [p.full_tensor().cpu() for p in model.parameters()]
    assert all(weight.dtype == torch.float32 for weight in weights)
    if exact:
        assert_close((total.cpu() / N, grads), (last_loss, flat(gradients[-1])))
        assert_close(weights, list(reference.parameters()))
    else:
        assert 1e-4 < (grads - flat(gradients[-1])).norm() / grads.norm() < 0.05
    return meter.held, meter.most_gathered


held: dict[str, list[int]] = {}
gathered: dict[str, int] = {}
sent: dict[str, Counter[str]] = {}


def run(name: str, build: Callable[[], nn.Module], exact: bool = True) -> None:
    with record() as timeline:
        held[name], gathered[name] = launch(lambda: train(build(), exact), world_size=N)[0]
    calls, sent[name] = timeline.collectives(rank=0, during="step 2"), Counter()
    for call in calls:
        sent[name][call.name] += call.bytes
    after, peak = held[name][-1] / W, max(held[name]) / W
    print(f"{name}: holds {after:.2f}W after a step and {peak:.2f}W at its peak")
    traffic = ", ".join(f"{kind} {size / W:.2f}W" for kind, size in sent[name].items())
    print(f"    {len(calls)} calls: {traffic}")


# %%
# Here are three ways to shard: the root only; each block; and each block with
# ``reshard_after_forward=False``, which keeps a unit whole from its forward pass to its backward
# pass. With DDP a rank would hold :math:`4W`: weights, gradients and Adam's two averages. Predict:
# which of the three holds the least at its peak, and which sends the most?


def root_only() -> nn.Module:
    return fully_shard(make_model(), mesh=init_device_mesh(current_device().type, (N,)))


run("root only", root_only)
run("blocks, kept", lambda: shard(make_model(), reshard_after_forward=False))
run("blocks", lambda: shard(make_model()))

assert all(trace[-1] == 4 * W / N for trace in held.values())
assert gathered == {"root only": W, "blocks, kept": W, "blocks": B + R}
assert max(held["root only"]) == 3 * W / N + 2 * W
assert max(held["blocks"]) <= 4 * W / N + 2 * (B + R)
assert sent["root only"] == sent["blocks, kept"] == {"all_gather": W, "reduce_scatter": W}
assert sent["blocks"] == {"all_gather": 2 * W - R, "reduce_scatter": W}

# %%
# After a step all three hold :math:`4W/N`: 28 GB on each of four ranks, for 7 billion parameters in
# float32. But it is the peak that has to fit.

layers = sum(not list(layer.children()) for layer in reference.modules())
figures.show_curves(
    {name: [size / W for size in trace] for name, trace in held.items()},
    xticks=[0, layers, len(held["blocks"]) - 1],
    xticklabels=["forward begins", "backward begins", "step ends"],
    ylabel="held by one rank (multiples of W)",
    ylim=(0, 3),
    title="Smaller units, freed sooner, lower the peak of a step",
    alt="Bytes held during a step. With the root as the only unit they climb all through the "
    "backward pass. With blocks kept they climb going forward and fall going back. With blocks "
    "freed they stay lowest. All three end at the same level.",
)

# %%
# With the root alone, every rank has all the weights and all the gradients whole: :math:`2W`,
# however many ranks there are. Blocks that are kept still have all the weights whole when the
# backward pass begins, but shard each block's gradients as soon as they are ready. With blocks that
# are freed, the default, only one block and the root are whole at a time. The price is a second
# all-gather of all but the root, which would be needed again at once: :math:`2W - R` in all, here
# :math:`1.91W`. On the site you can :ref:`step through that run <step-fsdp>`, rank by rank.
#
# We have not counted the collectives' own buffers. FSDP also *prefetches*: it gathers the next unit
# while this one computes. So allow a few more :math:`B` on a real device. Units much smaller than a
# block save little more, and make many small calls, each of which pays the network's latency.
#
# A model too large to build
# --------------------------
# ``make_model()`` builds all the weights on every rank before any is sharded. A tensor on the
# *meta* device has a shape but no memory. So build there, shard, and let ``to_empty`` allocate just
# the shards. They hold garbage until you fill them, and so do any buffers, such as a precomputed
# mask. We fill them from a second meta model, of which one layer at a time is real. That assumes
# that ``reset_parameters`` is all the initialization there is, and that no weights are tied.


@torch.no_grad()
def from_meta() -> nn.Module:
    with torch.device("meta"):
        model, blueprint = make_model(), make_model()
    model = shard(model)
    assert all(p.is_meta for p in model.parameters())
    model.to_empty(device=current_device())
    assert nbytes(list(model.parameters())) == W / N

    torch.manual_seed(0)
    for prefix, layer in blueprint.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding | nn.LayerNorm):
            layer.to_empty(device="cpu").reset_parameters()
            for name, whole in layer.named_parameters(prefix):
                p = model.get_parameter(name)
                # Every rank has drawn the same numbers, so nothing has to be sent.
                p.copy_(distribute_tensor(whole, p.device_mesh, p.placements, src_data_rank=None))
            layer.to_empty(device="meta")
    return model


run("from meta", from_meta)

# %%
# It trains to the same weights as the one process, so it started from the same ones. The usual
# shortcut is to call ``reset_parameters()`` on the sharded layers themselves. On a GPU, ``DTensor``
# then gives each shard its own random numbers. On the CPU it only warns, and ranks with one seed
# draw identical shards. To start from trained weights, load them after ``to_empty``: see
# :lesson:`sharded_checkpoints`.
#
# Smaller weights, fewer activations
# ----------------------------------
# The whole weights are a temporary copy anyway, so they may as well be in bfloat16. The shards and
# Adam's state stay in float32, so that small updates aren't rounded away
# (:lesson:`mixed_precision`). Reduce in float32 too, since a sum over many ranks in bfloat16 loses
# its small terms. Unlike ``autocast``, the policy runs every layer in bfloat16, which is why
# ``train`` casts the logits for the loss. This is the one option here that changes the result.

policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
run("bfloat16", lambda: shard(make_model(), mp_policy=policy), exact=False)
assert sent["bfloat16"] == {"all_gather": (2 * W - R) / 2, "reduce_scatter": W}

# %%
# The all-gathers halve, and so do the whole weights and gradients. The shards don't.
#
# FSDP does nothing about *activations*, the tensors that the forward pass saves for the backward
# pass. *Activation checkpointing* saves only a block's input, and runs the block again when the
# backward pass gets there, for about a third more arithmetic. (Despite the name, it writes no
# file.) :lesson:`out_of_memory` measures what that saves. It costs no traffic, because the weights
# have been gathered for the backward pass already.


def recomputing() -> nn.Module:
    model = make_model()
    for block in model.blocks.values():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return shard(model)


run("recomputed", recomputing)
assert sent["recomputed"] == sent["blocks"]

# %%
# Hybrid sharding
# ---------------
# Every block needs an all-gather, which is fine inside a machine and can be slow between machines.
# Given a mesh of two dimensions, ``fully_shard`` shards along the second, of :math:`N_\text{shard}`
# ranks, and replicates along the first, as DDP would. This is *hybrid sharding*. Make
# :math:`N_\text{shard}` the number of devices in one machine. Here it is 2.


def hybrid_mesh() -> DeviceMesh:
    return init_device_mesh(current_device().type, (2, 2), mesh_dim_names=("replicate", "shard"))


run("hybrid", lambda: shard(make_model(), hybrid_mesh()))
assert held["hybrid"][-1] == 4 * W / 2
assert sent["hybrid"] == {"all_gather": 2 * W - R, "reduce_scatter": W, "all_reduce": W / 2}

# %%
# The all-gathers and reduce-scatters now stay inside a machine. All that crosses between machines
# is an all-reduce of each rank's :math:`W/N_\text{shard}` of gradients. In return a rank holds
# :math:`4W/N_\text{shard}`, here :math:`2W`, and more machines no longer make that smaller.
#
# FSDP's traffic doesn't depend on the batch, but the arithmetic that hides it does. With gradient
# accumulation, every micro-batch pays it again. ``set_requires_gradient_sync(False)`` puts off the
# reduce-scatters, but then each rank holds whole gradients. If a rank has too few tokens to hide
# the all-gathers behind, or one block doesn't fit, split the computation itself, as
# :lesson:`tensor_parallel` does next. :doc:`/parallelism` helps you choose.
#
# Clipping
# --------
# Clipping scales the gradient down if its norm exceeds a limit. That is the norm of the whole
# gradient, which no rank has. ``clip_grad_norm_`` gets it right, because a ``DTensor`` knows that
# it is a piece. The norm that it returns is a ``DTensor`` too: to log it, call ``full_tensor()`` on
# every rank.


def clip(limit: float) -> tuple[Tensor, Tensor]:
    model = shard(make_model())
    tiny.loss(model(mine(inputs[0])), mine(targets[0])).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), limit)
    return norm.full_tensor(), flat([p.grad.full_tensor() for p in model.parameters()])


norm, clipped = launch(clip, 0.01, world_size=N)[0]
assert_close(norm, flat(gradients[0]).double().norm().float())
assert_close(clipped / 0.01, flat(gradients[0]) / norm)
print(f"Clipped to 0.01, the whole gradient has the norm {clipped.norm():.3f}")

# %%
# Code that works on ``to_local()`` has thrown that knowledge away, and clips each shard by its own
# norm. :lesson:`pipeline_parallel` measures the harm.
#
# Exercise
# --------
# Do what ``clip_grad_norm_`` did. Given this rank's shards of the gradients, as plain tensors,
# return the norm of the whole gradient with one all-reduce. The mesh has a dimension named
# ``"shard"``, and may have another.


def whole_norm(shards: list[Tensor], mesh: DeviceMesh) -> Tensor:
    raise NotImplementedError


# %%
# The check splits one process's gradients by rows, first over all ranks and then within pairs, as
# full and hybrid sharding do. It runs on four ranks and on six.


def test_whole_norm() -> None:
    ranks, device = dist.get_world_size(), current_device()
    full = init_device_mesh(device.type, (ranks,), mesh_dim_names=("shard",))
    hybrid = init_device_mesh(device.type, (ranks // 2, 2), mesh_dim_names=("replicate", "shard"))
    expected = flat(gradients[0]).norm().item()
    for kind, mesh in [("full", full), ("hybrid", hybrid)]:
        pieces, place = mesh["shard"].size(), mesh.get_local_rank("shard")
        shards = [g.tensor_split(pieces)[place].to(device, copy=True) for g in gradients[0]]
        ratio = whole_norm(shards, mesh).item() / expected
        assert abs(ratio - 1) < 1e-3, f"with {kind} sharding it is {ratio:.2f} times the true norm"


check(test_whole_norm, world_size=(4, 6))

# %%
# .. dropdown:: Solution
#
#    Squares add up, norms don't. Add them over the ranks that hold different shards.
#
#    .. code-block:: python
#
#       def whole_norm(shards: list[Tensor], mesh: DeviceMesh) -> Tensor:
#           squares = torch.stack([piece.square().sum() for piece in shards]).sum()
#           dist.all_reduce(squares, group=mesh.get_group("shard"))
#           return squares.sqrt()
#
# .. dropdown:: A plausible wrong answer
#
#    A sum over all ranks is right until there are replicas. Then it counts each shard once for
#    every replica.
#
#    .. code-block:: python
#
#       def whole_norm(shards: list[Tensor], mesh: DeviceMesh) -> Tensor:
#           squares = torch.stack([piece.square().sum() for piece in shards]).sum()
#           dist.all_reduce(squares)
#           return squares.sqrt()
