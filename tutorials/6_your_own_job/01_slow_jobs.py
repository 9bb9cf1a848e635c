"""
Slow jobs
=========

Your job trains correctly, and takes three times as long as it should. Where does the time go?

A slow job is usually a waiting job. Its processes, the *ranks*, average their gradients in every
step with an *all-reduce*, a call that all must make, so a rank that comes early waits for the rest.
Who waits tells you the cause: all ranks but one, all ranks for their data, or all ranks for the
network. You will find the first with PyTorch's profiler, and then have the course's tool name each.
On GPUs, with NCCL, that tool can name only the first two, and the third takes the profiler.
"""

# %%
# Profile every rank
# ------------------
# This is the script of :lesson:`ddp_basics` under ``torch.profiler``. The profiler slows a job and
# its traces are large, so a ``schedule`` skips the first steps and keeps only a few. PyTorch names
# most parts of a step by itself, and ``record_function`` names any other.
#
# We also plant a fault: rank 0 sends each loss to a dashboard, and waits for the answer. Predict
# which rank will spend longer in the all-reduce.

from everyrank import examples

examples.show("ladder/ddp_profiled.py", since="ladder/ddp.py")

# %%
# The times will differ on your machine.

output = examples.show_run("torchrun --standalone --nproc-per-node 2 ddp_profiled.py")
assert examples.losses(output) == examples.one_device_losses()

[row] = [line for line in output.splitlines() if line.startswith("all_reduce")]
on_rank_0, on_rank_1 = map(float, row.split()[1::2])
assert on_rank_0 <= on_rank_1

# %%
# Both ranks' steps are equally long, since they wait for each other. Rank 1's profile alone would
# blame the network, for it spends most of a step in the all-reduce, inside its backward pass. But
# the same all-reduce is quick on rank 0. The rank at fault is the one that waits *least*.
#
# Such a rank, which comes late step after step, is a *straggler*. It may have a hot device or
# longer sequences, but very often it is rank 0, doing a chore that nobody counted as training. The
# chore is in no row, because the profiler sees only operators and named blocks: rank 0's parts just
# fall 100 ms short of its step. ``with_stack=True`` would record Python's calls too.
#
# ``profiler.key_averages().table()`` lists every operator. The script also leaves each rank's
# trace, such as ``rank_0.json``, which `Perfetto <https://ui.perfetto.dev>`_ opens. On an
# accelerator, the CPU, or *host*, only queues work, so its times say little. There, find the
# trace's row of compute kernels, and read the gaps in it:
#
# .. list-table::
#    :header-rows: 1
#
#    * - During the gap
#      - The cause
#    * - A collective, such as the all-reduce, runs about as long on every rank.
#      - The network
#    * - A collective runs, but is short on one rank.
#      - That rank was late.
#    * - The host is in the data loader.
#      - The input
#    * - The host starts one tiny kernel after another.
#      - Python can't keep up. Use larger batches, or compile.
#
# One rank's trace can't tell the first two apart, so always save several.
#
# The same answer, with no edit
# -----------------------------
# That took changes to the script, and it left us to find the line. The course's tool compares the
# ranks of a script as it is, and names the line. :doc:`Install the course </install>`, and put
# ``-m everyrank watch`` before your script's name:
#
# .. code-block:: bash
#
#    torchrun --nproc-per-node 8 -m everyrank watch --out run train.py
#
# A thread in each rank then looks, up to a hundred times a second, at what the rank is doing:
# *waiting* for communication, getting its *input*, or *other* work, which includes the arithmetic.
# When the job ends, you get a summary of those samples without the start-up, a verdict, and all
# ranks' collectives on one axis in ``run/trace.json``.
#
# :func:`~everyrank.record` does the same for :func:`~everyrank.launch`, which runs a function on
# two ranks. Ours is a DDP loop whose batches and logging we can swap. :func:`~everyrank.span` marks
# its steps for the figures: the summary doesn't need it. First, the job with nothing wrong:

import time
from collections.abc import Callable, Iterator
from itertools import pairwise

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from everyrank import Timeline, current_device, figures, launch, record, span, tiny

ROWS, LENGTH, WIDTH, DEPTH = 8, 64, 64, 2
Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]


def from_memory(steps: int = 16) -> Batches:
    yield from zip(*tiny.text_batches(steps, ROWS, LENGTH, dist.get_rank()), strict=True)


def train(source: Callable[[], Batches], log: Callable[[float], None] | None = None) -> None:
    device = current_device()
    model = DistributedDataParallel(tiny.Transformer(WIDTH, DEPTH).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in source():
        with span("step"):
            loss = tiny.loss(model(inputs.to(device)), targets.to(device))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            value = loss.item()  # An accelerator runs behind Python. Reading a value waits for it.
        if log:
            log(value)


with record() as sound:
    launch(train, lambda: from_memory(60))

print(sound.summary())
assert ": the input." not in sound.summary()

# %%
# Some waiting is normal: no two ranks finish a step at quite the same moment. If other programs
# keep the ranks off the processors, the verdict says that the machine is busy.
#
# All ranks wait, except one
# --------------------------
# Now we add the script's chore.

script = examples.load("ladder/ddp_profiled.py")
DELAY = script.DELAY

with record() as straggling:
    launch(train, from_memory, script.send_to_dashboard)

print(straggling.summary())
assert "a straggler, rank 0" in straggling.summary()

# %%
# The line is found by subtraction: take the late rank's share of samples on each line, and take
# away the other ranks' share on it. What all ranks do cancels out, however long it takes. The
# timeline agrees that rank 0 is the last to call the all-reduce in most steps.

calls = [straggling.collectives("all_reduce", rank=rank, during="step") for rank in range(2)]
rank_0_was_last = [zero.start > one.start for zero, one in zip(*calls, strict=True)]
assert sum(rank_0_was_last) > len(rank_0_was_last) / 2

# %%

fig, ax = figures.subplots(figsize=(6.4, 2.4))
figures.draw_timeline(ax, straggling)
ax.get_legend().remove()
ax.set_xlim(1000 * calls[1][-5].start, 1000 * calls[1][-1].end)
for label in ax.texts:
    label.set_clip_on(True)
ax.set_title("Rank 1 waits in the all-reduce while rank 0 is away")
figures.show(
    fig,
    alt="A timeline of two ranks' last steps. Rank 0 has a gap after each step. Rank 1 spends "
    "that time inside an all-reduce.",
)

# %%
# With 1,000 ranks, 999 would sit out each of those gaps. The cure is to do the chore less often, or
# in a thread. When the extra time is on lines that all ranks run, compare the ranks' batches, and
# then their hardware: a cause that follows the machine when you renumber the ranks is in the
# machine.
#
# Ranks can also take turns at being late, as when sequence lengths vary or each rank collects
# garbage at a moment of its own. Every step then lasts as long as its slowest rank, which gets
# worse as ranks are added, and yet all ranks have the same averages. The summary tells that from a
# slow network by timing each collective on the rank that arrived last, which waited for nobody.
#
# All ranks wait for their data
# -----------------------------
# Now each batch comes from slow storage. The ranks are late by the same amount, so none waits for
# another, and a search for a straggler finds nothing.


def from_storage() -> Batches:
    for batch in from_memory():
        time.sleep(DELAY)  # Stands for a read over the network.
        yield batch


with record() as starved:
    launch(train, from_storage)

print(starved.summary())
assert ": the input." in starved.summary()

# %%
# A read needn't be fast if it starts early, and a ``DataLoader`` with ``num_workers`` reads ahead
# in that many processes. Divide the time of a read by that of a step: with reads of 100 ms and
# steps of 25 ms, it takes four workers to keep up.
#
# A test that needs no tool: train on one batch, over and over. If the job speeds up, the input was
# holding it back.
#
# All ranks wait for the network
# ------------------------------
# DDP sends gradients while the backward pass computes others. Whatever is still on its way when the
# computation ends is *exposed* communication, and only that part costs time. An embedding table is
# the worst case: it is large, costs almost no arithmetic, and gets its gradient last. We train just
# such a table, and add up the gradients of four *micro-batches* in each step, with the usual
# mistake: each is all-reduced, though only their sum is needed.
#
# This job runs on the CPU. An accelerator's backend, such as NCCL, only queues its work, so from
# Python a wait for the network looks the same as a wait for the device. The summary then says that
# it can't tell, and you need the profiler's trace.

MICRO_BATCHES = 4


def train_table() -> None:
    model = DistributedDataParallel(torch.nn.Embedding(32_000, WIDTH), gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(40):
        for _ in range(MICRO_BATCHES):
            model(torch.arange(LENGTH)).sum().backward()
        optimizer.step()


with record() as exposed:
    launch(train_table, device="cpu")

print(exposed.summary())
assert f"DDP made {MICRO_BATCHES} rounds of all-reduce" in exposed.summary()

# %%
# Here no rank is spared. The cures are to send less, as in :lesson:`less_communication`, to give
# each step more tokens to hide behind, or to send less often: DDP's ``no_sync`` would hold back the
# first three all-reduces (:lesson:`batch_size`). The summary counts those of each step, so it finds
# that mistake even on a fast link.
#
# In depth: how fast could it be?
# -------------------------------
# A job in which nobody waits may still be slow. *Model FLOPs utilisation* (MFU) compares it with
# the hardware: the floating-point operations that the model needs each second, as a share of what
# the devices can do.
#
# Estimate first. A weight of a linear layer costs two operations for each token in the forward
# pass, a multiplication and an addition. The backward pass costs twice that, for the gradients of
# the weight and of the input: six in all. Our 106,496 such weights and 512 tokens make 327 million.
#
# Attention has two products without weights. In each, a token meets ``LENGTH`` vectors of ``WIDTH``
# numbers, at the same six operations a number. That adds 2 x 6 x 64 x 64 for each token and block,
# or 50 million. ``FlopCounterMode`` counts the real thing. On the *meta* device tensors have shapes
# and no data, so the count needs no memory.

from torch.utils.flop_counter import FlopCounterMode

with torch.device("meta"):
    model, tokens = tiny.Transformer(WIDTH, DEPTH), torch.zeros(ROWS, LENGTH, dtype=torch.int64)
with FlopCounterMode(display=False) as counter:
    tiny.loss(model(tokens), tokens).backward()
flops = counter.get_total_flops()

weights = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
assert flops == (6 * weights + 12 * WIDTH * LENGTH * DEPTH) * ROWS * LENGTH
print(f"{weights:,} weights, and {flops:,} operations in a rank's step")

# %%
# For the peak we time a large matrix product, on both ranks at once, in the precision that we train
# in. Published figures divide by the data sheet's peak instead, which is higher.


def step_seconds(timeline: Timeline) -> float:
    """Return the least time from one step's start to the next: a busy machine only adds to it."""
    return min(b.start - a.start for a, b in pairwise(timeline.spans("step", rank=0)))


def measure_peak() -> float:
    size = 256 if current_device().type == "cpu" else 2048
    x, best = torch.randn(size, size, device=current_device()), float("inf")
    for _ in range(20):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


peak = max(launch(measure_peak))
jobs = {"nothing wrong": sound, "straggler": straggling, "slow input": starved}
mfu = {name: flops / step_seconds(timeline) / peak for name, timeline in jobs.items()}
assert max(mfu["straggler"], mfu["slow input"]) < flops / DELAY / peak

# %%

figures.show_bars(
    {name: 100 * share for name, share in mfu.items()},
    xlabel="MFU in the fastest step (% of the measured peak)",
    label="{:.3g}%",
    title="A job that waits uses less of the same hardware",
    alt="Three bars of model FLOPs utilisation, for the sound job, the straggler and the slow "
    "input. All three do the same arithmetic, and the sound job's bar is the longest.",
)

# %%
# Even the sound job spends much of its time on what MFU doesn't count: normalisation, the softmax,
# the optimizer and Python. The smaller the model, the more those weigh. Count only what the model
# needs, so a forward pass that activation checkpointing repeats lowers MFU, as it should. For a
# real job, divide by the mean step and not the fastest: you pay for all of them.
#
# ``record()`` also works around the loop of your own ``torchrun`` script. :doc:`/timeline` has the
# summary's method and its limits.
# Next, :lesson:`out_of_memory` looks inside a step again, this time for the bytes.
#
# Exercise
# --------
# Ranks needn't have equal batches. Each knows the operations of its own step, and the seconds that
# it took without any waiting. Return the MFU of the whole job, on every rank. You will need
# ``dist.all_reduce``, from :lesson:`collectives`.

from everyrank import check


def job_mfu(flops: float, seconds: float, peak: float) -> float:
    """``peak`` is one device's, in operations a second."""
    raise NotImplementedError


# %%
# In the check, first one rank has three times as much to do, and then one has a slower device. It
# runs on two ranks, and again with a third.


def test_job_mfu() -> None:
    cases = [  # each rank's operations and seconds, the peak, and the MFU of two ranks and of three
        ([(50.0, 1.0), (150.0, 3.0), (160.0, 2.0)], 100.0, {2: 1 / 3, 3: 0.4}),
        ([(80.0, 4.0), (120.0, 1.0), (100.0, 5.0)], 200.0, {2: 1 / 8, 3: 0.1}),
    ]
    ranks = dist.get_world_size()
    for all_steps, peak, mfus in cases:
        steps, expected = all_steps[:ranks], mfus[ranks]
        result = job_mfu(*steps[dist.get_rank()], peak)
        assert abs(result - expected) < 1e-6, f"steps of {steps} don't make an MFU of {result:.1%}"


check(test_job_mfu)

# %%
# .. dropdown:: Solution
#
#    The operations add up, and the step lasts as long as its slowest rank.
#
#    .. code-block:: python
#
#       def job_mfu(flops: float, seconds: float, peak: float) -> float:
#           total = torch.tensor(flops, device=current_device())
#           longest = torch.tensor(seconds, device=current_device())
#           dist.all_reduce(total)
#           dist.all_reduce(longest, dist.ReduceOp.MAX)
#           return (total / longest).item() / (dist.get_world_size() * peak)
#
# .. dropdown:: A plausible wrong answer
#
#    The mean of the ranks' own figures leaves out the two seconds for which rank 0 waits.
#
#    .. code-block:: python
#
#       def job_mfu(flops: float, seconds: float, peak: float) -> float:
#           own = torch.tensor(flops / seconds / peak, device=current_device())
#           dist.all_reduce(own)
#           return own.item() / dist.get_world_size()
