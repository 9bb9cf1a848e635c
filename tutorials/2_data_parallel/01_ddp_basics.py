"""
DDP basics
==========

Your model trains on one device, and you have been given more. What has to change, and how do you
know that it still learns the same thing?

You will train with ``DistributedDataParallel`` (DDP), prove that the result equals one process on
the whole batch, and run it as a script under ``torchrun``. Then come the first things that go
wrong: a slow process, a checkpoint that won't load, and a model too big for one device. You can
start here if you know PyTorch on one device. The topics are those of PyTorch's
`Getting Started with DDP <https://docs.pytorch.org/tutorials/intermediate/ddp_tutorial.html>`_.
"""

# %%
# One process, then two
# ---------------------
# First, the result to reproduce: one process that trains on whole batches.

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

from everyrank import current_device, examples, figures, launch

Weights = dict[str, torch.Tensor]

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


reference = make_model()
reference_losses = fit(reference, inputs, targets)
print(f"loss: {reference_losses[0]:.2f} at first, {reference_losses[-1]:.2f} at last")

# %%
# In *data parallelism*, several processes run the same program. Each holds a copy of the model,
# called a *replica*, and works on its own share of every batch. Together they form a *process
# group*, in which each has a number, its *rank*, from 0 up to one less than the *world size*.
#
# This course's ``launch`` starts the ranks (two, by default), calls a function on each, and returns
# a list of their results. ``current_device()`` is a rank's own GPU, or else the CPU. The rest is
# plain PyTorch.
#
# To make it harder, each rank builds its model from a different seed. Before you run it, predict:
# will the ranks see the same losses? Will they end with the same weights?

from torch.nn.parallel import DistributedDataParallel


def my_share(batches: torch.Tensor) -> torch.Tensor:
    return batches.chunk(dist.get_world_size(), dim=1)[dist.get_rank()].to(current_device())


def train_with_ddp() -> tuple[torch.Tensor, Weights]:
    model = make_model(seed=dist.get_rank()).to(current_device())
    ddp = DistributedDataParallel(model)
    losses = fit(ddp, my_share(inputs), my_share(targets))
    return losses, model.state_dict()


results = launch(train_with_ddp, world_size=2)
rank_losses = torch.stack([losses for losses, _ in results])  # (ranks, steps)

assert not torch.allclose(rank_losses[0], rank_losses[1])
assert_close(rank_losses.mean(dim=0), reference_losses)
for _, weights in results:
    assert_close(weights, reference.state_dict())
print("The losses differ. Their mean, and every rank's weights, equal one process's.")

# %%
# The loop is the very same ``fit``. Only the wrapper and the share of the data are new.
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
# So a loss printed by rank 0 describes rank 0's share only. DDP never communicates losses.
#
# What DDP did
# ------------
# Ranks talk through *collectives*: operations that every rank must call, in the same order. DDP
# uses two. When it is built, it *broadcasts* rank 0's weights: every other rank overwrites its own
# with them, which is why the seeds didn't matter. And during each ``backward()``, it averages the
# gradients with an *all-reduce*, which leaves every rank with the sum of all ranks' tensors.
#
# The mean over a batch is the mean of its equal halves' means, so that average is the whole batch's
# gradient. Equal weights and equal gradients give equal weights again, and the weights need never
# be sent a second time. Here are both steps by hand, for a model whose every parameter gets a
# gradient.


def train_by_hand() -> Weights:
    model = make_model(seed=dist.get_rank()).to(current_device())
    for parameter in model.parameters():
        dist.broadcast(parameter.detach(), src=0)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for x, y in zip(my_share(inputs), my_share(targets), strict=True):
        optimizer.zero_grad()
        mse_loss(model(x), y).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()
        optimizer.step()
    return model.state_dict()


for weights in launch(train_by_hand):
    assert_close(weights, reference.state_dict())
print("By hand, the same weights again.")

# %%
# DDP improves on this loop by packing gradients into a few large *buckets*, and sending each while
# the backward pass is still running. :lesson:`ddp_from_scratch` builds that.
#
# As a script, under torchrun
# ---------------------------
# Your own script needs nothing from this course. Here is a complete one, with the setup that
# ``launch`` did for us.

examples.show("hello_ddp.py")

# %%
# ``torchrun`` starts the copies, and gives each some environment variables. ``init_process_group``
# reads who it is (``RANK``, ``WORLD_SIZE``) and where to meet the others (``MASTER_ADDR``,
# ``MASTER_PORT``). The *local rank* is a rank's number on its own machine, so it picks the device.
#
# The script names no vendor. ``torch.accelerator`` finds the machine's GPU or the like, and the
# *backend*, which carries the bytes, follows from the device: Gloo for the CPU, NCCL for NVIDIA's
# and AMD's GPUs, XCCL for Intel's. *Binding* makes a device this process's default. Until then the
# default is device 0 for everyone, and each rank would reserve memory there (:lesson:`devices`).
#
# ``examples.run`` runs a command as your terminal would. It takes some seconds, because each new
# process imports torch.

output = examples.run("torchrun --standalone --nproc-per-node 2 examples/hello_ddp.py")
first, second = sorted(line for line in output.splitlines() if line.startswith("rank "))
assert first.split()[-1] == second.split()[-1]
print(first, second, sep="\n")

# %%
# If that command stalls in your terminal, the machine's name may not resolve: add
# ``--local-addr 127.0.0.1``, as ``examples.run`` does. ``examples.run`` also keeps the job on
# loopback, where ``torchrun`` listens on every interface. On Windows, type it under WSL.
#
# ``--standalone`` keeps the job on one machine. For several, run one ``torchrun`` on each, by hand
# or from a scheduler such as Slurm, and name one machine as the meeting place, or *rendezvous*
# (:lesson:`multi_node`). This is two machines with eight devices each:
#
# .. code-block:: bash
#
#    torchrun --nnodes 2 --nproc-per-node 8 --rdzv-id my-job \
#        --rdzv-backend c10d --rdzv-endpoint first-machine:29400 examples/hello_ddp.py
#
# A slow rank slows them all
# --------------------------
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
    dist.barrier()  # A collective that moves no data: it waits until every rank has called it.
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
# NCCL, which you set with ``init_process_group(timeout=...)``. To see it expire, we make a second
# group of the same ranks with a very short one. We ask for the CPU, because Gloo then raises an
# exception that we can catch. NCCL by default ends the process.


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
# Saving and loading
# ------------------
# The replicas are equal, so one rank saves and all ranks load. Three details matter.
#
# - Save ``ddp.module``, the model inside the wrapper.
# - Put a barrier between saving and loading. Without it, rank 1 opens a file that is missing or
#   half written, and only sometimes.
# - Pass ``map_location``. A tensor is loaded onto the device that it was saved from, so without
#   it every rank puts a copy of the model on rank 0's device.

import tempfile
from pathlib import Path


def save_and_resume(folder: str) -> Weights:
    path = Path(folder, "model.pt")
    xs, ys = my_share(inputs), my_share(targets)

    ddp = DistributedDataParallel(make_model().to(current_device()))
    fit(ddp, xs[:15], ys[:15])
    if dist.get_rank() == 0:
        torch.save(ddp.module.state_dict(), path)
    dist.barrier()

    resumed = make_model(seed=123).to(current_device())
    resumed.load_state_dict(torch.load(path, map_location=current_device()))
    fit(DistributedDataParallel(resumed), xs[15:], ys[15:])
    return resumed.state_dict()


with tempfile.TemporaryDirectory() as folder:
    for weights in launch(save_and_resume, folder):
        assert_close(weights, reference.state_dict())
print("Saved after 15 steps, resumed in a new model: the same weights as an unbroken run.")

# %%
# Plain SGD keeps no state. With momentum or Adam, save ``optimizer.state_dict()`` too. On several
# machines, the file must be on a disk that they share.
#
# Now the usual mistake: saving the wrapper, and loading that into a plain model.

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
# A replica that spans two devices
# --------------------------------
# If the model doesn't fit on one device, give each rank two and put half of the layers on each.
# The model moves its own activations, and DDP averages each gradient wherever it lives. Don't pass
# DDP's ``device_ids``, which is for a replica on a single device.


class TwoDeviceModel(nn.Module):
    def __init__(self, layers: nn.Sequential, first: torch.device, second: torch.device) -> None:
        super().__init__()
        self.first, self.second = first, second
        self.front, self.back = layers[:2].to(first), layers[2:].to(second)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.back(self.front(x.to(self.first)).to(self.second))


def train_split() -> tuple[str, Weights]:
    first = second = current_device()
    ranks = dist.get_world_size()
    if first.type != "cpu" and torch.accelerator.device_count() >= 2 * ranks:
        second = torch.device(first.type, first.index + ranks)  # Past every rank's first.

    # A group made with device_id accepts tensors on that device only, and new groups inherit the
    # restriction. In your own script, just leave device_id out of init_process_group.
    dist.group.WORLD.bound_device_id = None
    group = dist.new_group()

    layers = make_model()
    ddp = DistributedDataParallel(TwoDeviceModel(layers, first, second), process_group=group)
    fit(ddp, my_share(inputs), my_share(targets).to(second))
    return f"{first} and {second}", layers.state_dict()


for rank, (devices, weights) in enumerate(launch(train_split)):
    assert_close(weights, reference.state_dict())
    print(f"rank {rank}: halves on {devices}, and the same weights again")

# %%
# With fewer than four accelerators, both halves share a device and the moves do nothing. With
# four, notice that one device of each pair idles while the other works: this buys memory, not
# speed.
#
# Why not ``DataParallel``?
# -------------------------
# ``nn.DataParallel`` splits the batch inside one process, so it needs no launcher. But it drives
# each device from a thread, and the threads compete for Python's interpreter lock. In every step it
# moves weights, inputs, outputs and gradients through the first device. It can't cross machines,
# can't take a replica that spans devices, and splits only between CUDA's GPUs. With fewer than two
# it just calls the model. For a model with no dropout or BatchNorm the result is the same, and
# PyTorch recommends DDP even on one machine.


def train_with_data_parallel() -> Weights:
    model = make_model().to(current_device())
    fit(nn.DataParallel(model), inputs.to(current_device()), targets.to(current_device()))
    return model.state_dict()


if torch.cuda.is_available() or not torch.accelerator.is_available():
    assert_close(launch(train_with_data_parallel, world_size=1)[0], reference.state_dict())

# %%
# Takeaways
# ---------
# - DDP is one broadcast of the weights, and then an average of the gradients in every
#   ``backward()``. Splitting the data is your job.
# - Bind the device, then create the group. Let the backend follow from the device.
# - The ranks move at the pace of the slowest, and a timeout is reported by the others.
# - Save ``ddp.module`` on one rank, wait at a barrier, and load with ``map_location``.
# - To test a distributed program, compare it with one process.
#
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
