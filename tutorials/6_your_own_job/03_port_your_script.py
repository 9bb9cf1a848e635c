"""
Port your script
================

You have a script that trains in one process. Which lines must change for it to run on many ranks,
and how do you know that it still trains the same model?

You will take one realistic script to DDP and then to FSDP2 by its differences, and have
``everyrank compare`` check it against the original. Then you will make a mistake that no loss curve
would show, and see it found. Read :lesson:`ddp_basics` and :lesson:`fsdp` first.
"""

# %%
# The script
# ----------
# ``examples/train_single.py`` trains a small language model on lines of text. It has the parts that
# make a port hard: padded batches, accumulation, clipping, a schedule, an evaluation, and
# checkpoints that resume in the middle of an epoch. Its two ports stand beside it, and any of the
# three is a template that you can copy, along with ``accelerator.py``.
#
# We will read each port as its differences from the script before, one function at a time.

import difflib
import re
import shutil
import tempfile
from pathlib import Path

from everyrank import examples, figures


def functions(script: str) -> dict[str, list[str]]:
    text = examples.path(script).read_text(encoding="utf-8")
    found = re.finditer(r"^(?:def|class) (\w+).*?(?=\n\n\n)", text, re.DOTALL | re.MULTILINE)
    return {match[1]: match[0].splitlines() for match in found}


single, ddp, fsdp = (functions(f"train_{kind}.py") for kind in ("single", "ddp", "fsdp"))


def changes(before: list[str], after: list[str]) -> list[str]:
    lines = list(difflib.unified_diff(before, after, n=0))[2:]  # without the header
    return [line for line in lines if line[0] in "+-"]


# %%
# To DDP
# ------
# ``main`` joins the group, wraps the model, and lets one rank speak. All ranks build the model from
# one seed, but each step's seed holds the rank, so that their dropout masks differ.

print(*changes(single["main"], ddp["main"]), sep="\n")

# %%
# The most useful decision is in the flags: ``--batch-size`` is the *global* batch, on any number of
# ranks. Every rank works out the same batch, and keeps its share. So more ranks make a step
# quicker, and don't make it another step, and the learning rate can stay as it is.

print(*changes(single["batches_from"], ddp["batches_from"]), sep="\n")

# %%
# The loss is a mean over the tokens of the whole batch, so the ranks add up their counts first.
# Say that they have 100 and 140. Each divides its summed loss by 240. The right gradient is then
# the *sum* of theirs, and DDP takes the mean, so each multiplies by two. ``no_sync`` keeps the
# gradient at home until the last micro-batch (:lesson:`batch_size`).

print(*changes(single["backward"], ddp["backward"]), sep="\n")

# %%
# An evaluation must count each sample once, which rules out a ``DistributedSampler``'s repeats. It
# should also give all ranks equally many batches, because a sharded model's forward pass is a
# collective, and a rank with a batch more would wait for ever. Fillers that count for nothing do
# both.

print(*changes(single["evaluate"], ddp["evaluate"]), sep="\n")

# %%
# Only rank 0 writes the checkpoint, but every rank calls ``get_state_dict``.

print(*changes(single["save"], ddp["save"]), sep="\n")

# %%
# To FSDP2
# --------
# The DDP script was written with sharding in mind, so little is left. Shard the blocks and then the
# root, before the optimizer is made. ``no_sync`` goes: FSDP2 reduces after each micro-batch, so
# that no rank has to hold a whole gradient.

changed = [name for name in ddp if changes(ddp[name], fsdp[name])]
assert changed == ["backward", "main"]
for name in changed:
    print(f"In {name}:", *changes(ddp[name], fsdp[name]), sep="\n")

# %%
# Clipping and the checkpoint are unchanged, because ``clip_grad_norm_`` and ``get_state_dict`` know
# shards. The checkpoint is one whole file, so any of the three scripts resumes another's run. For a
# model that rank 0 can't hold, see :lesson:`sharded_checkpoints`.

# %%

fig, ax = figures.subplots(figsize=(6.4, 3.2))
start = [0] * len(single)
for label, before, after, shade in (("DDP", single, ddp, "0.3"), ("FSDP2", ddp, fsdp, "0.7")):
    added = [sum(line[0] == "+" for line in changes(before[n], after[n])) for n in single]
    ax.barh(list(single), added, left=start, color=shade, label=f"to {label}")
    start = added
assert not any(changes(single[name], fsdp[name]) for name in ("Model", "summed_loss"))
ax.invert_yaxis()
ax.legend(loc="upper right")
ax.set(xlabel="lines added or changed", title="A port leaves the model and its loss alone")
figures.show(
    fig,
    alt="Bars of changed lines for each function. Five functions change for DDP, and two of them "
    "again for FSDP2. The model, the loss and the reading of data don't change.",
)

# %%
# Does it train the same?
# -----------------------
# ``everyrank compare`` runs a script as it is, on several ranks, and a reference on one. It stops
# both after ten optimizer steps, and compares what went into each step and what came out. Here is
# the last port against the original, with dropout on. Its last line, which we leave out, says how
# much it allowed for rounding, and that depends on your hardware.

folder = Path(tempfile.mkdtemp())


def compare(script: str, status: int) -> str:
    command = f"everyrank compare --nproc 2 --reference examples/train_single.py {script}"
    verdict = examples.run(command, folder, status).partition("\nRounding:")[0]
    print(verdict)
    return " ".join(verdict.split())


assert compare("examples/train_fsdp.py --dropout 0.1", status=0).startswith("Same.")

# %%
# A mistake that the loss can't show
# ----------------------------------
# The line that is easiest to forget multiplies the loss by the number of ranks. Take it out of a
# copy of the DDP script. The gradient is now half of what it should be. Yet the logged loss is
# right, and Adam divides a constant factor out again, so the run looks well. Predict what
# ``compare`` reports first.

source = examples.path("train_ddp.py").read_text(encoding="utf-8")
careless = source.replace("(part * dist.get_world_size()).backward()", "part.backward()")
(folder / "careless.py").write_text(careless, encoding="utf-8")

assert "2 times too small" in compare("careless.py", status=1)
shutil.rmtree(folder)

# %%
# On 64 ranks this gradient would be 64 times too small, and would never reach the limit at which
# you meant to clip it.
#
# ``compare`` looks in the order in which one thing causes the next: the initial weights, the
# samples, the optimizer's settings, the gradient, the update, the buffers, and last, whether the
# replicas still agree. So what it names is the start of the trouble, and not a consequence.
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
# within those steps: samples of unequal length, an epoch that ends, an evaluation. Three ranks find
# more than two, since less divides by three. :doc:`The command's page </compare>` says how it
# tells rounding from a bug, and what it does about your files.
#
# Next, :lesson:`frameworks` shows the same port as three libraries make it for you.
#
# Exercise
# --------
# The templates drop an epoch's last, short batch. Suppose that you keep it, so that a batch of five
# samples meets three ranks, or a batch of two. Deal it out so that each sample is on one rank, and
# all ranks get equally many. Fill up with ``None``, which stands for a sample with no targets.

import torch.distributed as dist

from everyrank import check


def my_share(batch: list[int]) -> list[int | None]:
    raise NotImplementedError


# %%
# The check gathers the shares of three ranks, for batches of several sizes.


def test_my_share() -> None:
    for size in (6, 5, 2):
        shares: list[list[int | None]] = [[] for _ in range(dist.get_world_size())]
        dist.all_gather_object(shares, my_share(list(range(size))))
        assert all(isinstance(share, list) for share in shares), "my_share must return a list"
        dealt = sorted(sample for share in shares for sample in share if sample is not None)
        assert dealt == list(range(size)), f"of {size} samples, the ranks hold {dealt}"
        lengths = [len(share) for share in shares]
        assert set(lengths) == {-(-size // 3)}, f"{size} samples make shares of {lengths}"


check(test_my_share, world_size=3)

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
