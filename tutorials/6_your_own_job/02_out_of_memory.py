"""
Running out of memory
=====================

Your job survives its first step and runs out of memory in its second. You shard it over more
devices, and it still runs out. What is in there?

Only the fullest moment of a step matters, and a cure helps only if it shrinks what is alive at that
moment. You will find that moment with PyTorch's own instruments, and then measure the cures. If a
job has failed already, :doc:`/troubleshooting` goes from the moment of the error to its cause.
"""

# %%
# Measure the peak
# ----------------
# On an accelerator, PyTorch counts the bytes that tensors take, and remembers the most since the
# last reset. The CPU has no such counters, but the profiler reports every allocation and release.
# This is the course's one-device script, with either instrument around each step.

from everyrank import examples

examples.show("ladder/one_device_memory.py", since="ladder/one_device.py")

# %%

output = examples.show_run("python one_device_memory.py")
assert examples.losses(output) == examples.one_device_losses()

_, first, second, *_ = [float(line.split()[0]) for line in output.splitlines() if "peak" in line]
assert second > first

# %%
# The memory after a step, which is what people print, is a small part of the peak. And the second
# step's peak is higher than the first's. To explain both, we need to know what the bytes are.
#
# On an NVIDIA GPU, a *memory snapshot* shows each allocation with the line that made it. Call
# ``torch.cuda.memory._record_memory_history()`` before the steps and
# ``torch.cuda.memory._dump_snapshot()`` after them, and open the file in `PyTorch's viewer
# <https://pytorch.org/memory_viz>`_. We will draw such a picture from the profiler's events, so the
# rest of this lesson stays on the CPU even if you have an accelerator.
#
# What fills memory
# -----------------
# We give the small transformer a vocabulary that is 32 times its width, about the proportion of
# Llama 3 8B. The model takes its loss function as an argument, since one cure will replace it.
# ``record_function`` names a phase of the step for the profiler.

import os
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.profiler import profile, record_function
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from everyrank import check, figures, launch, tiny

WIDTH, DEPTH, VOCABULARY, ROWS, LENGTH, MB = 64, 8, 2048, 8, 64, 1e6
inputs, targets = tiny.text_batches(steps=2, batch_size=ROWS, length=LENGTH)


def whole_loss(head: nn.Module, hidden: Tensor, y: Tensor) -> Tensor:
    return cross_entropy(head(hidden), y)


class Model(nn.Module):
    def __init__(self, loss: Callable[[nn.Module, Tensor, Tensor], Tensor] = whole_loss) -> None:
        super().__init__()
        self.body = tiny.Transformer(WIDTH, DEPTH, length=LENGTH)
        self.body.embed.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.body.head = nn.Identity()
        self.head, self.loss = nn.Linear(WIDTH, VOCABULARY, bias=False), loss

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        hidden = self.body(x).flatten(0, 1)
        with record_function("loss"):
            return self.loss(self.head, hidden, y.flatten())


def train(build: Callable[[], Model]) -> torch.optim.Optimizer:
    torch.manual_seed(0)
    model = build()
    # With the default eps, Adam magnifies the rounding errors of gradients near zero.
    optimizer = torch.optim.Adam(model.parameters(), eps=1e-5, fused=True)
    for x, y in zip(inputs, targets, strict=True):
        with record_function("forward"):
            loss = model(x, y)
        with record_function("backward"):
            loss.backward()
        with record_function("optimizer"):
            optimizer.step()
            optimizer.zero_grad()
    return optimizer


# %%
# Estimate first, at four bytes a number. The weights take :math:`W` bytes, Adam's two averages
# :math:`2W`, and the gradients another :math:`W`. Each token has a score, or *logit*, for every
# entry of the vocabulary. And for each token, a block saves 16 vectors as long as the width for the
# backward pass, its *activations*: four around its two norms, four in attention, and eight in the
# MLP, which is four times as wide and saves twice.

W = sum(p.nbytes for p in Model().parameters())
ACTIVATIONS = DEPTH * 16 * ROWS * LENGTH * WIDTH * 4
LOGITS = ROWS * LENGTH * VOCABULARY * 4
print(f"W = {W / MB:.1f} MB, activations {ACTIVATIONS / MB:.1f} MB, logits {LOGITS / MB:.1f} MB")

# %%
# Predict the peak of a step. Is it the sum of all these?
#
# You can skip the next cell. Its ``measure`` trains for two steps under the profiler, and books
# each allocation to the phase that made it, until it is released.

PHASES = ("build", "optimizer", "forward", "loss", "backward")
read_trace = examples.load("ladder/one_device_memory.py").read_trace


def trace(work: Callable[[], Any]) -> tuple[Any, list[dict[str, Any]]]:
    torch.set_num_threads(1)  # Some kernels take scratch space for each thread.
    os.environ["KINETO_LOG_LEVEL"] = "6"  # Otherwise the profiler logs to stderr.
    with profile(profile_memory=True, use_kineto=True) as profiler:
        result = work()
    return result, read_trace(profiler)


def history(events: list[dict[str, Any]]) -> list[Counter[str]]:
    """Return each phase's bytes, after every allocation or release of a kilobyte or more."""
    phase, alive, changes = "build", {}, {}
    for number, event in enumerate(events):
        if event["name"] in PHASES:
            phase = event["name"]
        elif event["name"] == "[memory]" and abs(size := event["args"]["Bytes"]) >= 1000:
            if size > 0:
                alive[event["args"]["Addr"]] = number, phase
                # Weights and Adam's state outlive the trace. Anything else counts only once we see
                # its release: the profiler misses those on Gloo's threads, which would pile up.
                if phase in ("build", "optimizer"):
                    changes[number] = Counter({phase: size})
            elif event["args"]["Addr"] in alive:
                start, owner = alive.pop(event["args"]["Addr"])
                changes[start], changes[number] = Counter({owner: -size}), Counter({owner: size})
    return list(accumulate(changes[number] for number in sorted(changes)))


class Run(NamedTuple):
    held: list[Counter[str]]
    gradients: Tensor  # Adam's running average of them, so both steps count

    @property
    def peak(self) -> int:
        return max(held.total() for held in self.held)


def measure(build: Callable[[], Model]) -> Run:
    optimizer, events = trace(partial(train, build))
    averages = [optimizer.state[p]["exp_avg"] for p in optimizer.param_groups[0]["params"]]
    whole = [a.full_tensor() if isinstance(a, DTensor) else a for a in averages]
    return Run(history(events), nn.utils.parameters_to_vector(whole))


# %%
# :func:`~everyrank.launch` runs it in new processes, the *ranks*. One is enough for now.

plain = launch(measure, Model, world_size=1, device="cpu")[0]

# %%

totals = [held.total() for held in plain.held]

fig, ax = figures.subplots(figsize=(6.4, 3.8))
ax.stackplot(
    range(len(totals)),
    [[held[phase] / MB for held in plain.held] for phase in PHASES],
    labels=["weights", "Adam's state", "activations", "logits", "gradients of all kinds"],
    colors=["0.3", "0.55", "0.8", "#D55E00", "#F0C9A8"],
)
ax.plot([total / MB for total in totals], color="0.15", linewidth=0.6)
ax.set_xticks([len(totals) / 4, 3 * len(totals) / 4], ["first step", "second step"])
ax.tick_params(axis="x", length=0)
ax.set(xlabel="allocations and releases, in order", ylabel="allocated (MB)", xlim=(0, len(totals)))
ax.set_title("The peak comes as the second backward pass begins")
fig.legend(loc="outside lower center", ncols=3, frameon=False)
figures.show(
    fig,
    alt="Memory during two steps, stacked by kind. In each, activations climb through the forward "
    "pass, the logits and their gradients add a narrow spike, and all drain in the backward pass. "
    "Adam's state appears at the end of the first step, and lifts the whole of the second.",
)

# %%
# The peak is a spike, long gone by the end of the step. It has *three* tensors as large as the
# logits: the log-probabilities that the loss saves, their gradient, and the gradient of the logits.
# It has none of the weights' gradients, which ``zero_grad`` has released and the backward pass has
# yet to make. So it has only :math:`3W` of the :math:`4W`.

estimate = 3 * W + ACTIVATIONS + 3 * LOGITS
assert_close(plain.peak / estimate, 1.0, rtol=0.05, atol=0)
print(f"Estimated {estimate / MB:.0f} MB, measured {plain.peak / MB:.0f} MB")

# %%
# Why the second step fails
# -------------------------
# Adam makes its averages in its first ``step()``, when the activations have gone. So the first step
# never holds both, and every later step does.

first_peak = max(held.total() for held in plain.held if not held["optimizer"])
assert_close((plain.peak - first_peak) / W, 2.0, rtol=0.02, atol=0)
print(f"The first step peaks at {first_peak / MB:.0f} MB, which is 2W less than the second.")

# %%
# A device whose memory lies between the two peaks passes a trial of one step, and fails the job.
# Try a batch size for two steps at least, and with your longest sequences.
#
# The cures
# ---------
# All four leave the gradients as they were, and each has a price, so find the largest item first:
#
# ======================================  ========================  =============================
# The largest item                        The cure                  Its price
# ======================================  ========================  =============================
# Anything that grows with the batch      Gradient accumulation     Smaller kernels
# What blocks save for the backward pass  Activation checkpointing  A second forward pass
# The scores over a large vocabulary      A chunked loss            The last layer, run twice
# Weights, gradients and optimizer state  Sharding, with FSDP       Communication
# ======================================  ========================  =============================
#
# **Accumulation** (:lesson:`batch_size`) runs the batch as several *micro-batches*. Activations and
# logits shrink with the micro-batch, down to one sequence. But from the second micro-batch on, the
# weights' gradients are alive at the peak too.
#
# **Activation checkpointing** keeps only each block's input, and runs the block again in the
# backward pass: one vector for each token where there were 16. It does nothing for the logits,
# which are in no block.
#
# **A chunked loss** is the cure for those. A token's loss needs only its own logits, so we take a
# few tokens at a time through the output layer, ``head``, and the loss. The loop alone would still
# save every chunk's log-probabilities for the backward pass: ``checkpoint`` is what lets them go.

from torch.utils.checkpoint import checkpoint

PIECES = 4


def checkpointed(model: Model) -> Model:
    for block in model.body.blocks.values():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return model


def chunked_loss(head: nn.Module, hidden: Tensor, y: Tensor) -> Tensor:
    def summed(piece: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(head(piece), labels, reduction="sum")

    chunks = zip(hidden.chunk(PIECES), y.chunk(PIECES), strict=True)
    sums = [checkpoint(summed, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.stack(sums).sum() / (y != -100).sum()  # cross_entropy skips labels of -100


# %%
# Call the model with both checkpointing and a chunked loss *lean*. Each cure should shrink its own
# term of the estimate, and leave the rest.


def lean() -> Model:
    return checkpointed(Model(chunked_loss))


def cures() -> dict[str, Run]:
    return {
        "checkpointing": measure(lambda: checkpointed(Model())),
        "chunked loss": measure(lambda: Model(chunked_loss)),
        "lean": measure(lean),
    }


estimates = {
    "checkpointing": 3 * W + ACTIVATIONS / 16 + 3 * LOGITS,
    "chunked loss": 3 * W + ACTIVATIONS + 3 * LOGITS / PIECES,
    "lean": 3 * W + ACTIVATIONS / 16 + 3 * LOGITS / PIECES,
}
peaks = {"plain": plain.peak}
for name, run in launch(cures, world_size=1, device="cpu")[0].items():
    assert_close(run.gradients, plain.gradients, rtol=1e-4, atol=1e-7)
    assert_close(run.peak / estimates[name], 1.0, rtol=0.1, atol=0)
    peaks[name] = run.peak
    print(f"{name:14} estimated {estimates[name] / MB:.0f} MB, measured {run.peak / MB:.0f} MB")

# %%
# The gradients are the plain step's in all three. Most of what remains in the lean model is *model
# state*: the weights, their gradients and Adam's averages. None of these cures touches that.
#
# Why FSDP sometimes saves nothing
# --------------------------------
# *Fully sharded data parallelism* (:lesson:`fsdp`) divides the model state among :math:`N` ranks,
# and nothing else. Each call of ``fully_shard`` makes a module a *unit*, whose weights the ranks of
# a *mesh* gather just before it runs. We try it on the plain model and on the lean one, and also
# with the usual mistake: a single call, on the whole model, the *root*. Each rank takes the same
# batch as before, so that only the sharding differs.

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

N = 2


def sharded(model: Model, blocks: bool = True) -> Model:
    mesh = init_device_mesh("cpu", (N,))
    for unit in [*model.body.blocks.values(), model] if blocks else [model]:
        fully_shard(unit, mesh=mesh)
    return model


def shardings() -> dict[str, Run]:
    return {
        "plain, sharded": measure(lambda: sharded(Model())),
        "lean, root sharded": measure(lambda: sharded(lean(), blocks=False)),
        "lean, blocks sharded": measure(lambda: sharded(lean())),
    }


for name, run in launch(shardings, world_size=N, device="cpu")[0].items():
    assert_close(run.gradients, plain.gradients, rtol=1e-4, atol=1e-7)
    assert_close(run.held[-1].total() / (3 * W / N), 1.0, rtol=0.03, atol=0)
    peaks[name] = run.peak

assert peaks["plain, sharded"] > 0.9 * peaks["plain"]
assert peaks["lean, root sharded"] > 0.9 * peaks["lean"]
assert peaks["lean, blocks sharded"] < 0.85 * peaks["lean"]

# %%

figures.show_bars(
    {name: peak / MB for name, peak in peaks.items()},
    xlabel="peak of a rank (MB)",
    label="{:.1f}",
    title="Sharding pays once the rest is small, and only block by block",
    alt="Seven bars of peak memory. Checkpointing and a chunked loss each lower the "
    "plain step's, and the lean model has about a third of it. Sharding the plain model, or only "
    "the root of the lean one, changes little. The lean model with its blocks sharded is lowest.",
)

# %%
# Between steps all three sharded runs hold :math:`3W/N`, or 4 MB, and look like a success. But at
# the peak, the first two have saved less than a tenth. The plain model's is mostly activations and
# logits, so no number of ranks would remove more than its :math:`3W`. With the root as the only
# unit, a rank holds all the weights through both passes, on top of its shards. Only the last run
# shards what is largest, and keeps most of it sharded during the step.
#
# Your own job
# ------------
# The same arithmetic holds at full size. One sequence of 8,192 tokens, with Llama 3's vocabulary of
# 128,256, has 4.2 GB of float32 logits, and so a spike of 12.6 GB. For such a loss, PyTorch 2.14
# has ``torch.nn.functional.linear_cross_entropy``, which works in chunks if you pass ``options``.
#
# To find the peak of your own model before you have the devices, use :doc:`the planner </plan>`.
# :doc:`/parallelism` helps you to choose a method. Next, :lesson:`port_your_script` takes a whole
# script to many ranks.
#
# Exercise
# --------
# A job may also train for hours, and run out of memory in its first evaluation. Each rank has as
# many batches as the others, all of one size. Return the mean loss of all ranks' batches, without
# saving activations. Training goes on afterwards. ``mean_over_ranks`` is there for you to call.

import torch.distributed as dist

from everyrank import current_device


def mean_over_ranks(number: float) -> float:
    total = torch.tensor(number, device=current_device())
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def evaluate(model: Model, batches: list[tuple[Tensor, Tensor]]) -> float:
    raise NotImplementedError


# %%
# The check adds dropout, compares the loss, and wants a peak below the activations of one batch. It
# runs on one rank and on three.


def test_evaluate() -> None:
    torch.manual_seed(0)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    x, y = tiny.text_batches(steps=2 * ranks, batch_size=ROWS, length=LENGTH)
    model, batches = Model(), list(zip(x, y, strict=True))[rank::ranks]
    expected = model(x.flatten(0, 1), y).item()
    model.body.head = nn.Dropout(0.5)
    loss, events = trace(partial(evaluate, model, batches))
    assert abs(loss - expected) < 1e-4, f"the mean loss is {expected:.4f}, not {loss:.4f}"
    peak = max(held.total() for held in history(events))
    assert peak < ACTIVATIONS, f"it peaks at {peak / MB:.0f} MB, so it still saves activations"
    assert model.training and model(*batches[0]).requires_grad, "the model isn't ready to train"


check(test_evaluate, world_size=(1, 3))

# %%
# .. dropdown:: Solution
#
#    Under ``no_grad`` a layer saves nothing, since no backward pass will come.
#
#    .. code-block:: python
#
#       def evaluate(model: Model, batches: list[tuple[Tensor, Tensor]]) -> float:
#           model.eval()
#           with torch.no_grad():
#               losses = [model(x, y) for x, y in batches]
#           model.train()
#           return mean_over_ranks(torch.stack(losses).mean().item())
#
# .. dropdown:: A plausible wrong answer
#
#    ``eval()`` switches layers such as dropout, and leaves autograd on. Each loss in the list keeps
#    its batch's activations for a backward pass that never comes, so memory grows with every
#    batch.
#
#    .. code-block:: python
#
#       def evaluate(model: Model, batches: list[tuple[Tensor, Tensor]]) -> float:
#           model.eval()
#           losses = [model(x, y) for x, y in batches]
#           model.train()
#           return mean_over_ranks(torch.stack(losses).mean().item())
