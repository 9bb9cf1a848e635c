"""
Port your script
================

You have a script that trains in one process. Which lines must change for it to run on many ranks,
and how do you know that it still trains the same model?

You will take one realistic script through two ports, and have ``everyrank compare`` check the
result against the original. Then you will see it find a mistake that no loss curve would show.

A *rank* is one of the job's processes, usually with a device of its own. All run the same script,
each on its share of every batch, and they meet in *collectives*: calls that every rank must make.
With ``DistributedDataParallel`` (:lesson:`DDP <ddp_basics>`), each holds the whole model, and they
average their gradients. If the model is too large for that, :lesson:`FSDP2 <fsdp>` gives each rank
a *shard* of it.
"""

# %%
# The script
# ----------
# ``examples/train_single.py`` trains a small language model on lines of text. It has the parts that
# make a port hard: padded batches, accumulation, clipping, a schedule, an evaluation, and
# checkpoints that resume in the middle of an epoch. Here are its two main functions.

from everyrank import examples, figures

examples.show("train_single.py", "backward", "main")

# %%
# Its two ports stand beside it. :doc:`Download any of the three </compare>` as a template, along
# with :doc:`accelerator.py </api>`, the one file that they need besides PyTorch. We will read each
# port as its differences from the script before, one function at a time.

import difflib
import re


def functions(script: str) -> dict[str, list[str]]:
    text = examples.path(script).read_text(encoding="utf-8")
    found = re.finditer(r"^(?:def|class) (\w+).*?(?=\n\n\n)", text, re.DOTALL | re.MULTILINE)
    return {match[1]: match[0].splitlines() for match in found}


single, ddp, fsdp = (functions(f"train_{kind}.py") for kind in ("single", "ddp", "fsdp"))


def changes(before: list[str], after: list[str]) -> list[str]:
    lines = list(difflib.unified_diff(before, after, n=2))[3:]  # without the header
    return ["     ..." if line.startswith("@@") else line for line in lines]


# %%
# To DDP
# ------
# ``torchrun``, which comes with PyTorch, starts the ranks and tells each its number:
#
# .. code-block:: bash
#
#    torchrun --standalone --nproc-per-node 2 train_ddp.py --out run
#
# If that stalls, the machine's name may not resolve: add ``--local-addr 127.0.0.1``.
#
# In ``main``, :func:`~everyrank.init_distributed` chooses this rank's device and calls
# ``torch.distributed.init_process_group``, which connects the ranks. Their number is the *world
# size*. Then ``main`` wraps the model, and lets one rank speak. All ranks build the model from one
# seed, but each step's seed holds the rank, so that their dropout masks differ.

print(*changes(single["main"], ddp["main"]), sep="\n")

# %%
# The most useful decision is in the flags: ``--batch-size`` is the *global* batch, on any number of
# ranks. Every rank works out the same batch, and keeps its share. So more ranks make a step
# quicker, and don't make it another step, and the learning rate can stay as it is.

print(*changes(single["batches_from"], ddp["batches_from"]), sep="\n")

# %%
# The loss is a mean over the tokens of the whole batch, so the ranks first add up their counts:
# ``dist.all_reduce`` replaces a tensor with its sum over the ranks. Say that they have 100 and 140.
# Each divides its summed loss by 240. The right gradient is then the *sum* of theirs, and DDP takes
# the mean, so each multiplies by two. ``no_sync`` puts off the averaging until the last of a step's
# forward passes (:lesson:`batch_size`).

print(*changes(single["backward"], ddp["backward"]), sep="\n")

# %%
# An evaluation must count each sample once. PyTorch's ``DistributedSampler`` doesn't: it repeats
# some, to even out the shares. Yet the shares should be even, because a sharded model's forward
# pass is a collective, and a rank with a batch more would wait for ever. So we even them out with
# fillers that count for nothing.

print(*changes(single["evaluate"], ddp["evaluate"]), sep="\n")

# %%
# Only rank 0 writes the checkpoint, but every rank calls ``get_state_dict``.

print(*changes(single["save"], ddp["save"]), sep="\n")

# %%
# Two jobs in one folder would overwrite each other's checkpoints, so the script locks it. Rank 0
# takes the lock for the whole job, and tells the others whether to go on.

print(*changes(single["claim"], ddp["claim"]), sep="\n")

# %%
# To FSDP2
# --------
# The DDP script was written with sharding in mind, so little is left, and the command is the same.
# ``fully_shard`` spreads a module's weights over a *mesh* of ranks, and gathers them whenever the
# module runs. Call it on each block and then on the whole model, the *root*, before the optimizer
# is made. ``no_sync`` goes: FSDP2 averages after each backward pass, so that no rank has to hold a
# whole gradient.

changed = [name for name in ddp if changes(ddp[name], fsdp[name])]
assert changed == ["backward", "main"]
for name in changed:
    print(f"In {name}:", *changes(ddp[name], fsdp[name]), sep="\n")

# %%
# Clipping and the checkpoint are unchanged, because ``clip_grad_norm_`` and ``get_state_dict`` know
# shards. The checkpoint is one whole file, so any of the three scripts resumes another's run. It
# holds the settings and a hash of the text, so a run with other ones is refused. For a model that
# rank 0 can't hold, see :lesson:`sharded_checkpoints`.

added = {
    name: {
        "to DDP": sum(line.startswith("+") for line in changes(single[name], ddp[name])),
        "to FSDP2": sum(line.startswith("+") for line in changes(ddp[name], fsdp[name])),
    }
    for name in single
}
assert all(single[name] == fsdp[name] for name in ("Model", "summed_loss"))

# %%

figures.show_bars(
    added,
    xlabel="lines added or changed",
    title="A port leaves the model and its loss alone",
    alt="Bars of changed lines for each function. Six functions change for DDP, and two of them "
    "again for FSDP2. The model, the loss and the reading of data don't change.",
)

# %%
# Does it train the same?
# -----------------------
# ``everyrank compare`` runs a script as it is, on several ranks, and a reference on one. It stops
# both after ten optimizer steps, and compares what went into each step and what came out. Here is
# the last port against the original. We ask for dropout, whose random masks ``compare`` turns off
# in both runs. We leave out the verdict's last line, which says how much it allowed for rounding,
# since that depends on your hardware.
#
# The system keeps what the runs write away from your files. Where it can't, as on Windows,
# ``compare`` asks before it starts. These run in an empty folder, so we agree with a flag.


def compare(script: str, status: int) -> str:
    flags = "--nproc 2 --allow-unconfined --reference examples/train_single.py"
    command = f"everyrank compare {flags} {script}"
    verdict = examples.run(command, status=status).partition("\nRounding:")[0]
    print(f"$ {command}\n{verdict}")
    return verdict


assert compare("examples/train_fsdp.py --dropout 0.1", status=0).startswith("Same.")

# %%
# A mistake that the loss can't show
# ----------------------------------
# The easiest thing to forget is to multiply the loss by the number of ranks.
# ``examples/careless_port.py`` is the DDP script with that one slip:

print(*changes(ddp["backward"], functions("careless_port.py")["backward"]), sep="\n")

# %%
# The gradient is now half of what it should be. Yet the logged loss is right, and Adam divides a
# constant factor out again, so the run looks well. Predict what ``compare`` reports first.

assert "2 times too small" in compare("examples/careless_port.py", status=1)

# %%
# On 64 ranks this gradient would be 64 times too small, and would never reach the limit at which
# you meant to clip it.
#
# ``compare`` looks in the order in which one thing causes the next: the initial weights, the
# samples, the optimizer's settings, the gradient, the update, the buffers, and last, whether the
# ranks' copies of the model still agree. So it names the start of the trouble, not a consequence.
#
# Your own script
# ---------------
# Keep the original, and port a copy. Check after each change, with a model small enough for one
# rank:
#
# .. code-block:: bash
#
#    everyrank compare --nproc 2 --reference original.py ported.py --your-flags
#
# Without ``--reference``, the port is compared with itself on one rank. Choose data that is awkward
# within those steps: samples of unequal length, a short last batch, an evaluation. Three ranks find
# more than two, since less divides by three. :doc:`The command's page </compare>` says how it
# tells rounding from a bug, and what it does about your files.
#
# Next, :lesson:`frameworks` shows the same port as three libraries make it for you.
#
# Exercise
# --------
# The templates drop an epoch's last, short batch. Suppose that you keep it, so that a batch of five
# samples meets three ranks, or a batch of two. Deal it out so that each sample is on one rank, and
# all ranks get equally many. Fill up with ``None``, which stands for a sample with no targets, and
# use as few as you can.

import math

import torch.distributed as dist

from everyrank import check


def my_share(batch: list[int]) -> list[int | None]:
    raise NotImplementedError


# %%
# The check gathers the shares of two ranks, and then of three, for batches of several sizes.


def test_my_share() -> None:
    ranks = dist.get_world_size()
    for size in (6, 5, 4, 2):
        batch, shares = [17, 0, 42, 5, 23, 8][:size], [None] * ranks
        dist.all_gather_object(shares, my_share(batch.copy()))
        assert all(isinstance(share, list) for share in shares), "my_share must return a list"
        dealt = [sample for share in shares for sample in share if sample is not None]
        assert sorted(dealt) == sorted(batch), f"of the batch {batch}, the ranks hold {dealt}"
        lengths, each = [len(share) for share in shares], math.ceil(size / ranks)
        assert set(lengths) == {each}, f"{size} samples make shares of {lengths}, not {each} each"


check(test_my_share)

# %%
# .. dropdown:: Solution
#
#    It is the evaluation's recipe. Since the loss is divided by the tokens of the whole batch, a
#    filler changes nothing.
#
#    .. code-block:: python
#
#       def my_share(batch: list[int]) -> list[int | None]:
#           ranks = dist.get_world_size()
#           return [*batch, *[None] * (-len(batch) % ranks)][dist.get_rank() :: ranks]
#
# .. dropdown:: A plausible wrong answer
#
#    Every sample is counted once, but a rank with a short share may make one forward pass fewer,
#    and the others then wait for it.
#
#    .. code-block:: python
#
#       def my_share(batch: list[int]) -> list[int | None]:
#           return batch[dist.get_rank() :: dist.get_world_size()]
