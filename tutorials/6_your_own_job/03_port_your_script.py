"""
Port your script
================

You have a script that trains in one process. Which lines must change for it to run on many ranks,
and how do you know that it still trains the same model?

You will take one realistic script to :lesson:`DDP <ddp_basics>` and then to :lesson:`FSDP2 <fsdp>`,
and check the result against the original. Then you will see ``everyrank compare`` find a mistake
that the loss curve hides.
"""

# %%
# The script, and its port to DDP
# -------------------------------
# ``train_single.py`` trains a small language model on lines of text. It has the parts that make a
# port hard: padded batches, accumulation, clipping, a schedule, an evaluation, and checkpoints that
# resume in the middle of an epoch. :doc:`Download it or either of its ports </compare>` as a
# template, along with :doc:`accelerator.py </api>`, the one file that they need besides PyTorch.

from everyrank import examples, figures

examples.show("train_single.py", "main")

# %%
# In the port, each of the job's processes, or *ranks*, holds the whole model and takes a share of
# every batch. :func:`~everyrank.init_distributed` chooses this rank's device and connects the
# ranks. Then ``main`` wraps the model, and lets one rank speak. All ranks build the model from one
# seed, but each step's seed holds the rank, so that their dropout masks differ.

examples.show("train_ddp.py", "main", since="train_single.py")

# %%
# ``torchrun`` starts the ranks. If it stalls, the machine's name may not resolve: add
# ``--local-addr 127.0.0.1``.

output = examples.show_run(
    "torchrun --standalone --nproc-per-node 2 train_ddp.py --batch-size 20 --steps 3"
)

# %%
# The first check of any port is that it prints the original's losses. We let the original run for
# longer, to use its curve below: the warm-up makes both runs begin alike.

from torch.testing import assert_close

original = examples.losses(examples.run("python train_single.py --batch-size 20 --steps 30"))
assert_close(examples.losses(output), original[:3], atol=1e-4, rtol=0)

# %%
# What else changed
# -----------------
# The most useful decision is in the flags: ``--batch-size`` is the *global* batch, on any number of
# ranks. In ``batches_from``, every rank works out the same batch, and keeps its share. So more
# ranks make the same step quicker, and the learning rate can stay as it is.

examples.show("train_ddp.py", "batches_from", since="train_single.py")

# %%
# The loss is a mean over the tokens of the whole batch, so in ``backward`` the ranks first add up
# their counts: ``dist.all_reduce`` replaces a tensor with its sum over the ranks. Say that they
# have 100 and 140. Each divides its summed loss by 240. The right gradient is then the *sum* of
# theirs, and DDP takes the mean, so each multiplies by two. ``no_sync`` puts off the averaging
# until the last of a step's forward passes (:lesson:`batch_size`).

examples.show("train_ddp.py", "backward", since="train_single.py")

# %%
# ``evaluate`` must count each sample once. PyTorch's ``DistributedSampler`` doesn't: it repeats
# some, to even out the shares. Yet the shares should be even, because a sharded model's forward
# pass is a *collective*, a call that every rank must make, and a rank with a batch more would wait
# for ever. So we even them out with fillers that count for nothing.

examples.show("train_ddp.py", "evaluate", since="train_single.py")

# %%
# In ``save``, only rank 0 writes the checkpoint, but every rank calls ``get_state_dict``.

examples.show("train_ddp.py", "save", since="train_single.py")

# %%
# Two jobs in one folder would overwrite each other's checkpoints, so ``claim`` locks it. Rank 0
# takes the lock for the whole job, and tells the others whether to go on.

examples.show("train_ddp.py", "claim", since="train_single.py")

# %%
# To FSDP2
# --------
# The DDP script was written with sharding in mind, so little is left, and the command is the same.
# ``fully_shard`` spreads a module's weights over a *mesh* of ranks, and gathers them whenever the
# module runs. Call it on each block and then on the whole model, the *root*, before the optimizer
# is made. ``no_sync`` goes: FSDP2 averages after each backward pass, so that no rank has to hold a
# whole gradient.

examples.show("train_fsdp.py", since="train_ddp.py")

# %%
# Clipping and the checkpoint are unchanged, because ``clip_grad_norm_`` and ``get_state_dict`` know
# shards. Neither port touched the model, its loss or the reading of data. The checkpoint is one
# whole file, so any of the three scripts resumes another's run. It holds the settings and a hash of
# the text, so a run with other ones is refused. For a model that rank 0 can't hold, see
# :lesson:`sharded_checkpoints`.
#
# A mistake that the loss can't show
# ----------------------------------
# The easiest thing to forget is to multiply the loss by the number of ranks. ``careless_port.py``
# is the DDP script with that one slip:

examples.show("careless_port.py", "backward", since="train_ddp.py")

# %%
# The gradient is half of what it should be. Yet the logged loss is computed correctly, and Adam
# divides a constant factor out again, so the run looks well.

output = examples.run(
    "torchrun --standalone --nproc-per-node 2 careless_port.py --batch-size 20 --steps 30"
)
careless = examples.losses(output)
assert_close(careless, original, atol=0, rtol=0.02)

# %%

steps = range(1, len(original) + 1)
figures.show_curves(
    {"the original": (steps, original), "the careless port": (steps, careless)},
    reference="the original",
    xlabel="step",
    ylabel="loss",
    title="With half the gradient, the loss stays within 2%",
    alt="Two loss curves over 30 steps, of the original script and of the careless port. They fall "
    "together, and can hardly be told apart.",
)

# %%
# Compare the gradients too
# -------------------------
# ``everyrank compare`` runs a script as it is, on several ranks, and a reference on one. It stops
# both after ten optimizer steps, and compares what went into each step and what came out. We leave
# out the verdict's last line, which says how much it allowed for rounding, since that depends on
# your hardware.
#
# The system keeps what the runs write away from your files. Where it can't, as on Windows,
# ``compare`` asks before it starts. These run in an empty folder, so we agree with a flag.


def compare(script: str, status: int) -> str:
    command = f"everyrank compare --nproc 2 --allow-unconfined --reference train_single.py {script}"
    verdict = examples.run(command, status=status).partition("\nRounding:")[0]
    print(f"$ {command}\n{verdict}")
    return verdict


assert "2 times too small" in compare("careless_port.py", status=1)

# %%
# On 64 ranks this gradient would be 64 times too small, and would never reach the limit at which
# you meant to clip it.
#
# ``compare`` looks in the order in which one thing causes the next: the initial weights, the
# samples, the optimizer's settings, the gradient, the update, the buffers, and last, whether the
# ranks' copies of the model still agree. So it names the start of the trouble, not a consequence.
#
# The FSDP2 port passes. One rank and two draw different dropout masks, so if a script has dropout,
# ``compare`` turns it off in both runs, and says so.

assert compare("train_fsdp.py --dropout 0.1", status=0).startswith("Same.")

# %%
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
