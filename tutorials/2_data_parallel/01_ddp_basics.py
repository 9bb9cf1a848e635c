"""
DDP basics
==========

Your model trains on one device, and you have been given more. What has to change, and how do you
know that it still learns the same thing?

You will run a training script with ``DistributedDataParallel`` (DDP), prove that the result equals
one process's, and give it a checkpoint. You can start here if you know PyTorch on one device. The
lesson covers PyTorch's
`Getting Started with DDP <https://docs.pytorch.org/tutorials/intermediate/ddp_tutorial.html>`_.
"""

# %%
# The script
# ----------
# In *data parallelism*, several processes run the same program. Each holds a copy of the model,
# called a *replica*, and works on its own share of every batch. A process's number is its *rank*,
# from 0 up to one less than the *world size*.
#
# This script trains a small language model in that way. It is a rung of
# :doc:`the ladder </ladder>`, the one program that grows through the course. The model, the data
# and the printing are in three files beside it, none of which splits anything.

from everyrank import examples

examples.show("ladder/ddp.py")

# %%
# ``torchrun``, which comes with PyTorch, starts two copies. They take a GPU each if there are two,
# and otherwise the CPU.

on_two = examples.show_run("torchrun --standalone --nproc-per-node 2 ddp.py")

# %%
# If that stalls in your terminal, the machine's name may not resolve: add
# ``--local-addr 127.0.0.1`` after ``torchrun``. On Windows, type it under WSL.
#
# What changed from one device
# ----------------------------

examples.show("ladder/ddp.py", since="ladder/one_device.py")

# %%
# - **The wrapper** keeps the replicas equal. It needs a *process group*, the ranks' connections to
#   each other, which ``init_distributed`` makes once it has picked this rank's device.
# - **The sampler** gives each rank different samples. DDP splits no data.
# - **The batch size** of a ``DataLoader`` is one rank's. We divide, so that a step still has 16
#   passages in all.
# - **The loss** is that of one rank's share, and DDP never communicates it. We average it only to
#   print it.
#
# One device prints the same eight losses.

on_one = examples.show_run("python one_device.py")
assert examples.losses(on_two) == examples.losses(on_one)

# %%
# Who gets which samples
# ----------------------
# ``DistributedSampler`` needs no communication. Every rank shuffles the whole data set with the
# same seed, and rank 0 of two takes every second index from the first, and rank 1 from the second.
# Told a rank and a world size, it will show us that with no group.

import torch
from torch.utils.data import DataLoader, DistributedSampler


def batches(rank: int, world_size: int, epoch: int) -> list[list[int]]:
    sampler = DistributedSampler(range(8), num_replicas=world_size, rank=rank)
    sampler.set_epoch(epoch)
    return [batch.tolist() for batch in DataLoader(range(8), 4 // world_size, sampler=sampler)]


for epoch in range(2):
    alone, first, second = batches(0, 1, epoch), batches(0, 2, epoch), batches(1, 2, epoch)
    print(f"epoch {epoch}:  alone {alone}   rank 0 {first}   rank 1 {second}")
    for whole, left, right in zip(alone, first, second, strict=True):
        assert sorted(left + right) == sorted(whole)
assert batches(0, 2, epoch=0) != batches(0, 2, epoch=1)

# %%
# In each step, the two ranks' batches together are one process's batch. The shuffle's seed is the
# sampler's ``seed`` plus the epoch, and only ``set_epoch`` tells it the epoch. If the samples don't
# divide evenly it repeats a few, which matters for a score (:lesson:`data_and_evaluation`).
#
# Why the result is the same
# --------------------------
# Ranks talk through *collectives*: operations that every rank must call, in the same order. DDP
# uses two. When it is built, it *broadcasts* rank 0's weights, and every other rank overwrites its
# own with them. And during each ``backward()``, it averages the gradients with an *all-reduce*,
# which leaves every rank with the sum of all ranks' tensors.
#
# The mean over a batch is the mean of its equal halves' means, so that average is the whole batch's
# gradient. Equal weights and equal gradients give equal weights again, and the weights need never
# be sent a second time. :lesson:`ddp_from_scratch` builds this, and sends the gradients while the
# backward pass is still running, as DDP does.
#
# Printed losses have four decimals. For a proof, we compare every weight of a smaller model after
# 30 steps. This course's ``launch`` calls a function on each of two ranks, whose group it has made,
# and returns a list of the results. ``current_device()`` is a rank's own GPU, or else the CPU.
#
# To make it harder, each rank builds its model from a different seed. Before you run it, predict:
# will the ranks see the same losses? Will they end with the same weights?

import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from everyrank import current_device, figures, launch

torch.manual_seed(0)
inputs = torch.randn(30, 16, 10)  # (steps, batch, features)
targets = torch.tanh(inputs @ torch.randn(10, 5))  # (steps, batch, outputs)


def make_model(seed: int = 0) -> nn.Sequential:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 5))


def fit(model: nn.Module, xs: torch.Tensor, ys: torch.Tensor) -> torch.Tensor:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    losses = []
    for x, y in zip(xs, ys, strict=True):
        optimizer.zero_grad()
        loss = mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def my_share(batches: torch.Tensor) -> torch.Tensor:
    return batches.chunk(dist.get_world_size(), dim=1)[dist.get_rank()].to(current_device())


def train_with_ddp() -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    model = make_model(seed=dist.get_rank()).to(current_device())
    ddp = DistributedDataParallel(model)
    losses = fit(ddp, my_share(inputs), my_share(targets))
    return losses, model.state_dict()


reference = make_model()
reference_losses = fit(reference, inputs, targets)
results = launch(train_with_ddp, world_size=2)
rank_losses = torch.stack([losses for losses, _ in results])  # (ranks, steps)

assert not torch.allclose(rank_losses[0], rank_losses[1])
assert_close(rank_losses.mean(dim=0), reference_losses)
for _, weights in results:
    assert_close(weights, reference.state_dict())
print("The losses differ. Their mean, and every rank's weights, equal one process's.")

# %%
# ``assert_close`` allows for rounding, since the two runs add in different orders.

figures.show_curves(
    {
        "rank 0": rank_losses[0],
        "rank 1": rank_losses[1],
        "their mean": rank_losses.mean(dim=0),
        "one process": reference_losses,
    },
    reference="one process",
    xlabel="optimizer step",
    ylabel="loss (mean squared error)",
    title="The ranks' losses differ, but their mean is one process's",
    alt="Loss against step. The two ranks' curves wander on either side of their mean, "
    "which lies on the curve of the one-process run.",
)

# %%
# A checkpoint
# ------------
# The replicas are equal, so one rank saves and all ranks load.

examples.show("ladder/ddp_checkpoint.py", since="ladder/ddp.py")

# %%
# - Save ``model.module``, the model inside the wrapper. Save the optimizer too, for Adam's running
#   averages, and the epoch, for the sampler.
# - A *barrier* waits until every rank has called it. Without one after the save, a rank that goes
#   on to read the file finds it missing or old, and only sometimes.
# - Pass ``map_location``. A tensor is loaded onto the device that it was saved from, so without
#   it every rank puts a copy of the model on rank 0's device.
# - On several machines, the file must be on a disk that they share.
#
# We stop after one epoch, and then run the script again in the same folder.

import tempfile

with tempfile.TemporaryDirectory() as folder:
    before = examples.show_run(
        "torchrun --standalone --nproc-per-node 2 ddp_checkpoint.py --epochs 1", folder
    )
    after = examples.show_run("torchrun --standalone --nproc-per-node 2 ddp_checkpoint.py", folder)
assert examples.losses(before + after) == examples.losses(on_one)

# %%
# Three mistakes
# --------------
# **Leaving out** ``set_epoch``. There is no error. Every epoch has the order of the first, so each
# rank sees the same samples in the same batches for the whole run.
#
# **Keeping** ``shuffle=True`` in the ``DataLoader``. That one is an error. The sampler shuffles,
# so delete the argument.

sampler = DistributedSampler(range(8), num_replicas=2, rank=0)
print("two epochs without set_epoch:", list(sampler), list(sampler))
assert list(sampler) == list(sampler)
try:
    DataLoader(range(8), sampler=sampler, shuffle=True)
except ValueError as error:
    print("with shuffle=True:", error)

# %%
# **Saving the wrapper**, and loading that into a plain model.

from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

saved = launch(lambda: DistributedDataParallel(make_model().to(current_device())).state_dict())[0]
plain = make_model(seed=123)
outcome = plain.load_state_dict(saved, strict=False)
print("missing:   ", outcome.missing_keys)
print("unexpected:", outcome.unexpected_keys)
assert outcome.missing_keys == list(plain.state_dict())

consume_prefix_in_state_dict_if_present(saved, "module.")
plain.load_state_dict(saved)
assert_close(plain.state_dict(), make_model().state_dict())

# %%
# The wrapper holds your model as its attribute ``module``, so every key gained that prefix.
# Normally this is an error, ``Missing key(s) in state_dict``. It is tempting to silence it with
# ``strict=False``, as we did, but then *nothing* is loaded and the model keeps its random weights.
# Strip the prefix instead.
#
# In depth
# --------
# Without the helper, and on several machines
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# Your own script needs nothing from this course. Under ``torchrun``, this function does the work
# of ``init_distributed``.

examples.show("hello_ddp.py", "setup")

# %%
# ``torchrun`` gives each copy some environment variables. ``init_process_group`` reads who it is
# (``RANK``, ``WORLD_SIZE``) and where to meet the others (``MASTER_ADDR``, ``MASTER_PORT``). The
# *local rank* is a rank's number on its own machine, so it picks the device. The *backend*, which
# carries the bytes, follows from the device: Gloo for the CPU, NCCL for NVIDIA's and AMD's GPUs,
# XCCL for Intel's. :lesson:`devices` explains each step.
#
# ``--standalone`` keeps the job on one machine, though it still listens on every interface. (The
# commands that this lesson runs for you stay on loopback.) For several machines, run one
# ``torchrun`` on each, by hand or from a scheduler such as Slurm, and name one machine as the
# meeting place, or *rendezvous* (:lesson:`multi_node`). This is two with eight devices each:
#
# .. code-block:: bash
#
#    torchrun --nnodes 2 --nproc-per-node 8 --rdzv-id my-job \
#        --rdzv-backend c10d --rdzv-endpoint first-machine:29400 ddp.py
#
# A slow rank slows them all
# ~~~~~~~~~~~~~~~~~~~~~~~~~~
# An all-reduce can't finish before its last rank arrives. DDP's constructor and its ``backward()``
# hold such meeting points. So does its forward pass if the model has buffers, such as BatchNorm's
# running statistics, which it broadcasts. Let rank 1 be slow to load its data. To see what happens
# we record a *timeline*: ``record`` notes every collective of the launches inside it, and ``span``
# marks stretches of our own code.

import time
from datetime import timedelta

from everyrank import record, span


def skewed_step() -> None:
    ddp = DistributedDataParallel(make_model().to(current_device()))
    dist.barrier()
    with span("step"):
        with span("load data"):
            time.sleep(0.3 if dist.get_rank() == 1 else 0.1)
        loss = mse_loss(ddp(my_share(inputs)[0]), my_share(targets)[0])
        with span("backward"):
            loss.backward()
            loss.item()  # An accelerator runs behind Python. Reading a value waits for it.


with record() as timeline:
    launch(skewed_step)

(fast,), (slow,) = (timeline.spans("backward", rank=rank) for rank in range(2))
assert fast.end > slow.start
(gradients,) = timeline.collectives("all_reduce", rank=0, during="backward")
assert gradients.bytes == sum(p.nbytes for p in reference.parameters())
print(f"One all-reduce carried all {gradients.bytes:,} bytes of gradients.")

# %%

figures.show_timeline(
    timeline,
    during="step",
    title="Rank 0 spends its backward pass waiting for rank 1",
    alt="A timeline of two ranks. Rank 0 loads its data quickly, then sits in an all-reduce until "
    "rank 1 has loaded its own and joins it for an instant.",
)

# %%
# A profile of rank 0 would blame communication. The cause is on the rank that waited *least*.
#
# A rank won't wait for ever. Every group has a timeout, by default 30 minutes on Gloo and 10 on
# NCCL. ``init_process_group(timeout=...)`` sets it for the default group only: one that you make
# later, with ``new_group`` or as part of a mesh, has the default again unless you give it its own.
# To see a timeout expire, we make such a group with a very short one. We ask for the CPU, because
# Gloo then raises an exception that we can catch. NCCL by default ends the process.


def impatient() -> str:
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=1))
    try:
        if dist.get_rank() == 0:
            dist.all_reduce(torch.ones(1), group=group)
        else:
            time.sleep(2)  # Still busy when rank 0 gives up.
    except RuntimeError as error:
        return str(error)
    return "no error"


waiting, busy = launch(impatient, device="cpu", explain=False)  # No hints: PyTorch's own error.
assert "Timed out" in waiting and busy == "no error"
print("rank 0:", waiting[waiting.index("Timed out") :].partition(" for ")[0])

# %%
# The error appears on the rank that did nothing wrong, and the group can't be used again. So give
# the ranks equal work, and choose a timeout longer than the longest thing that one rank does alone,
# such as an evaluation or a save. :lesson:`hangs` shows how to find the cause when a job stops.
#
# A replica that spans two devices
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# If the model doesn't fit on one device, give each rank two and put half of the layers on each.
# The model moves its own activations, and DDP averages each gradient wherever it lives. Don't pass
# DDP's ``device_ids``, which is for a replica on a single device. The helper makes a group for one
# device, so this script makes its own.

examples.show("ladder/ddp_two_devices.py", "init_with_two_devices", "OnTwoDevices")

# %%

split = examples.show_run("torchrun --standalone --nproc-per-node 2 ddp_two_devices.py")
assert examples.losses(split) == examples.losses(on_one)

# %%
# With fewer than four accelerators, both halves share a device and the move does nothing. With
# four, one device of each pair idles while the other works: this buys memory, not speed.
# :lesson:`pipeline_parallel` keeps both busy.
#
# Why not ``DataParallel``?
# ~~~~~~~~~~~~~~~~~~~~~~~~~
# ``nn.DataParallel`` splits the batch inside one process, so it needs no launcher. But it drives
# each device from a thread, and the threads compete for Python's interpreter lock. In every step it
# moves weights, inputs, outputs and gradients through the first device. It can't cross machines,
# can't take a replica that spans devices, and splits only between CUDA's GPUs. With fewer than two
# it just calls the model. For a model with no dropout or BatchNorm the result is the same, and
# PyTorch recommends DDP even on one machine.


def train_with_data_parallel() -> dict[str, torch.Tensor]:
    model = make_model().to(current_device())
    fit(nn.DataParallel(model), inputs.to(current_device()), targets.to(current_device()))
    return model.state_dict()


if torch.cuda.is_available() or not torch.accelerator.is_available():
    assert_close(launch(train_with_data_parallel, world_size=1)[0], reference.state_dict())

# %%
# Next, :lesson:`batch_size` asks what more ranks do to the batch and the learning rate, and
# :lesson:`port_your_script` takes a realistic script through these steps.
#
# Exercise
# --------
# Replicas that drift apart train without complaint, so a test for it is worth having. Write one.
# It must give the same answer on every rank, since ranks that act on different answers would hang.

from everyrank import check


def replicas_agree(model: nn.Module) -> bool:
    """Whether every rank's parameters are exactly equal."""
    raise NotImplementedError


# %%
# ``check`` runs a test on real ranks, two and then three, and says what is wrong and on which rank.
# This test tries equal replicas, and then makes small changes on one rank after another.


def test_replicas_agree() -> None:
    assert replicas_agree(make_model().to(current_device())), "equal replicas were called different"
    changes = {
        "a slightly larger first layer": ("0.weight", lambda p: p * 1.000001),
        "two biases swapped": ("0.bias", lambda p: p[[1, 0, *range(2, len(p))]]),
        "another last bias": ("2.bias", lambda p: p + 1),
    }
    for number, (what, (name, change)) in enumerate(changes.items(), 1):
        weights, changed = make_model().state_dict(), number % dist.get_world_size()
        if dist.get_rank() == changed:
            weights[name] = change(weights[name])
        model = make_model().to(current_device())
        model.load_state_dict(weights)
        assert not replicas_agree(model), f"rank {changed} has {what}, but this rank didn't notice"
        assert torch.equal(model.get_parameter(name).cpu(), weights[name]), "it changed the model"


check(test_replicas_agree)

# %%
# .. dropdown:: Solution
#
#    Compare with rank 0's weights, then let the ranks count how many of them differ.
#
#    .. code-block:: python
#
#       def replicas_agree(model: nn.Module) -> bool:
#           mine = nn.utils.parameters_to_vector(model.parameters()).detach()
#           rank_0s = mine.clone()
#           dist.broadcast(rank_0s, src=0)
#           differences = (mine != rank_0s).sum()
#           dist.all_reduce(differences)
#           return differences.item() == 0
#
# .. dropdown:: A plausible wrong answer
#
#    Without the all-reduce, rank 0 compares its weights with themselves and is always content.
#
#    .. code-block:: python
#
#       def replicas_agree(model: nn.Module) -> bool:
#           mine = nn.utils.parameters_to_vector(model.parameters()).detach()
#           rank_0s = mine.clone()
#           dist.broadcast(rank_0s, src=0)
#           return torch.equal(mine, rank_0s)
