"""
Surviving a failure
===================

A long job on many machines will lose one of them. How do you make it carry on as if nothing had
happened?

You will kill two ranks under ``torchrun`` and still get the weights of an unbroken run, bit for
bit. Then you will find out what a checkpoint must hold, stop on a cluster's warning, resume with
fewer ranks, and work out how often to save. Read :lesson:`ddp_basics` and :lesson:`multi_node`
first. The failures here are made on purpose, so run this lesson on one machine.
"""

# %%
# A script that survives
# ----------------------
# When one rank dies, the others can't finish their next collective. The usual remedy is blunt:
# stop them all, start new ones, and load the last *checkpoint*, a saved copy of the run's state.
# That is exact if the checkpoint has everything that one step hands to the next.
#
# This run has Adam, a falling learning rate, dropout and shuffled data. Read ``train`` first; the
# sections below explain the rest. It has no code for handling failures. It always begins by looking
# for a checkpoint, so the same command starts the run and resumes it.

from everyrank import examples

examples.show("resumable.py")

# %%
# A second file runs that loop, and has two ranks die by ``SIGKILL``: one after step 13, and one in
# the middle of a save. That signal can't be caught, so neither gets to tidy up.

examples.show("resumable_killed.py", "die", "sabotage")

# %%
# ``torchrun --max-restarts 2`` watches its ranks. When one fails, it stops the others and runs the
# script again from the top, up to twice, counting in ``TORCHELASTIC_RESTART_COUNT``.

import sys
import tempfile
from pathlib import Path

scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)  # On several machines, this must be on a disk that they share.
if sys.platform == "win32":
    print("On Windows torchrun can't stop a rank that waits for a dead one, so run this under WSL.")
    output = ""
else:
    output = examples.show_run(
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 "
        "torchrun --standalone --nproc-per-node 2 --max-restarts 2 resumable_killed.py",
        folder,
    )

# %%
# Is it the same run? We import the script, and train without a break.

import re
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from everyrank import DeadlockError, check, current_device, figures, launch

job = examples.load("resumable.py")
STEPS = job.STEPS


def history(run: Any, until: int = STEPS) -> Tensor:
    """Train up to a step, and return the weights after each step on the way."""
    weights = []
    while run.step < until:
        run.advance()
        weights.append(run.weights())
    return torch.stack(weights)


spans = [(int(a) - 1, int(b)) for a, b in re.findall(r"steps (\d+) to (\d+)", output)]
if output:
    assert spans == [(0, 13), (10, 20), (15, 30)]
    assert "attempt 2: finds checkpoint.unfinished" in output
    [device] = re.findall(r"complete, on (\w+)", output)  # Each type has its own random numbers.
    expected = launch(lambda: history(job.Run())[-1], device=device)[0]
    assert all(torch.equal(torch.load(folder / f"weights_{r}.pt"), expected) for r in (0, 1))
    print("Two kills, and exactly the unbroken run's weights.")

# %%
# The failures cost only the steps since the last whole checkpoint.

if spans:
    saved = [start for start, _ in spans[1:]] + [STEPS]
    figures.show_bars(
        {
            f"attempt {attempt}": {"computed and saved": kept - start, "lost": end - kept}
            for attempt, ((start, end), kept) in enumerate(zip(spans, saved, strict=True))
        },
        xlabel="steps computed",
        title="A kill loses only the steps since the last whole checkpoint",
        alt="Three attempts as bars. The first saves ten steps and loses three, the second saves "
        "five and loses five, and the third saves the remaining fifteen.",
    )

# %%
# A rank that hangs has not failed, as far as ``torchrun`` can tell. Give ``init_process_group`` a
# ``timeout``, so that its peers fail in its place. And if ``torchrun`` dies with its machine,
# something above it, such as Slurm, must start it again.
#
# .. warning::
#
#    Ranks find each other by leaving their addresses in a *store*. The one that ``torchrun``
#    provides outlives a restart, so a new rank
#    `can read a dead rank's address <https://github.com/pytorch/pytorch/issues/135712>`_ and fail
#    to connect. So we ran ``torchrun`` with ``TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1``: with
#    ``--rdzv-backend c10d``, which ``--standalone`` implies, rank 0 then opens a new store for each
#    attempt. On several machines, also call plain ``init_process_group()``. The script's
#    ``init_distributed`` files its addresses under the number of the attempt, and each machine
#    counts its own restarts.
#
# What a checkpoint needs
# -----------------------
# Under DDP all ranks have the same model, optimizer and scheduler, so rank 0's will do. But each
# rank has its own random number generators, one for the CPU and one for its accelerator, and
# ``snapshot`` gathers their states. That makes it a collective: every rank must call it, at the
# same step. The order of the data follows from the epoch, so one count gives the position in it.
#
# Restore last, when everything is built: making a model draws random numbers, and making a
# scheduler sets the optimizer's learning rate. ``restore`` first compares the settings, because the
# optimizer's state holds the rate, and would override an edited one without a word.
#
# Is every piece needed? We stop after ten steps, and resume on new ranks with one piece at a time
# left as a new run has it. Which would you expect to get away with?

STOP = 10


def first_part() -> dict:
    run = job.Run()
    history(run, until=STOP)
    return job.snapshot(run)


def resume(state: dict, without: str | None) -> Tensor:
    run = job.Run()
    if without:
        state[without] = job.snapshot(run)[without]
    job.restore(run, state)
    return history(run)


unbroken = launch(lambda: history(job.Run()))[0]
checkpoint = launch(first_part)[0]
exact = launch(resume, checkpoint, None)
assert all(torch.equal(weights, unbroken[STOP:]) for weights in exact)

resumed = {"everything": exact[0]}
for piece in ("optimizer", "scheduler", "random state", "data position"):
    resumed[f"no {piece}"] = launch(resume, checkpoint, piece)[0]
    assert torch.dist(resumed[f"no {piece}"][-1], unbroken[-1]) > 0.01, piece

# %%
# With everything, the weights are the unbroken run's at every step. Otherwise they drift away.

later = range(STOP + 1, STEPS + 1)
figures.show_curves(
    {name: (later, (weights - unbroken[STOP:]).norm(dim=1)) for name, weights in resumed.items()},
    reference="everything",
    xlabel="step",
    xticks=range(STOP, STEPS + 1, 5),
    ylabel="distance between weights",
    title="Leave out any piece, and it is another run",
    alt="Distance from the unbroken run after resuming. It is zero with the whole checkpoint, and "
    "grows without the optimizer, the scheduler, the random state or the data position.",
)

# %%
# None of them raised an error. Without the optimizer, Adam forgets its averages. Without the
# scheduler, the learning rate climbs back. Without the position, the first samples come again, so a
# job that often restarts may never see the last ones. Other dropout masks are as good as the
# original ones, but with them you lose this exact comparison, which finds the other three bugs.
# (On an accelerator, exact equality may need ``torch.use_deterministic_algorithms(True)``.)
#
# Your run may have more state: a ``GradScaler``, an average of the weights, the generators of
# Python and NumPy. And a ``DataLoader`` draws a seed from the global generator whenever you start
# iterating over it, as you will after a restart, unless you give it a ``generator`` of its own.
#
# A save that is cut short
# ------------------------
# ``torch.save(state, path)`` begins by emptying the file. Fail then, and you have neither the old
# checkpoint nor the new. A save should be *atomic*: it happens entirely or not at all. So ``save``
# writes another file in the same folder, and renames it, which the file system does in one move.
# ``fsync`` puts the bytes on the disk first, in case the whole machine goes down.
#
# A model too large for one rank is saved as a folder of pieces. :lesson:`sharded_checkpoints`
# shows how, and how to tell a finished folder from an unfinished one.
#
# Stopping on a warning
# ---------------------
# *Preemption* is the cluster taking your machines back for another job. It may warn you first:
# `Slurm <https://slurm.schedmd.com/preempt.html>`_ sends ``SIGTERM``, and ``SIGKILL`` after a
# grace time, if your administrators have set one. Save in between, and you lose no work. (On
# Windows a ``SIGTERM`` from another process can't be caught, so a real job needs Linux or WSL.)
#
# Don't save in the signal handler, which may run halfway through the optimizer's step. Set a flag,
# and look at it between steps. Signals don't reach all ranks at the same instant, so the ranks must
# also *agree* on the step. ``on_any_rank`` all-reduces the flag, so that all stop as soon as any
# has been warned. ``claim`` uses the same agreement to keep a second job out of the folder.
#
# Here rank 1 gets its ``SIGTERM`` just before it looks, and rank 0 a step later. First we let each
# rank obey its own flag.

import signal

WARNED_AT = 12


def preempted(path: Path, agree: bool, dropout: float = 0.2) -> int:
    run = job.Run(dropout)

    def should_stop() -> bool:
        if run.step == WARNED_AT + (dist.get_rank() != 1):
            signal.raise_signal(signal.SIGTERM)  # We play the cluster.
        warned = bool(received)
        return job.on_any_rank(warned) if agree else warned

    with job.catching_sigterm() as received:
        job.train(run, path, should_stop)
    return run.step


def saved_step(path: Path) -> int:
    return torch.load(path, map_location="cpu")["step"]


try:
    launch(preempted, folder / "alone.pt", False, device="cpu")  # A hang may leave a GPU stuck.
except DeadlockError as error:
    print(str(error).splitlines()[0])
else:
    raise AssertionError("ranks that stop at different steps should not get through")
assert launch(saved_step, folder / "alone.pt")[0] < WARNED_AT

# %%
# Rank 1 went to gather the random states while rank 0 went on to average gradients. ``launch``
# notices; a real job would hang or crash, and save nothing. Now they agree.


def finish(path: Path, dropout: float = 0.2) -> Tensor:
    assert saved_step(path) == WARNED_AT
    run = job.Run(dropout)
    job.train(run, path, should_stop=lambda: False)
    return run.weights()


assert launch(preempted, folder / "agreed.pt", True) == [WARNED_AT] * 2
assert all(torch.equal(weights, unbroken[-1]) for weights in launch(finish, folder / "agreed.pt"))
print(f"Both ranks stopped at step {WARNED_AT}. Resumed, they reach the unbroken run's weights.")

# %%
# The same goes for any reason to save that ranks can see differently, such as the clock. On an
# accelerator, reading the flag makes the CPU wait for the device, so you may look only every few
# steps. When ``torchrun`` itself gets ``SIGTERM``, it passes it on to its ranks, kills them after
# 30 seconds, and restarts nothing. (PyTorch 2.14 has ``--shutdown-timeout`` to change that time,
# and 2.11 doesn't.) A step and a save must fit in both that and the cluster's grace time.
#
# Resuming with fewer ranks
# -------------------------
# A broken machine may have no replacement. Given a range, as in ``--nnodes 3:4``, ``torchrun``
# restarts with the machines that are left, provided that the one at ``--rdzv-endpoint`` is among
# them. So the world size can change under your script, and ours is ready for that in two ways. It
# fixes the global batch, so fewer ranks take more samples each. And it counts its position in
# samples of the whole job, which means the same to any number of ranks. We stop three ranks, and
# resume on three or on two. Which runs end where three unbroken ranks would?

# Saved generators fit one type of device, so the two ranks must use the type that three get.
device_type = launch(current_device, world_size=3)[0].type
for ranks, dropout in [(3, 0.2), (2, 0.0), (2, 0.2)]:
    path = folder / f"{ranks}-{dropout}.pt"
    on_three = launch(lambda p: history(job.Run(p))[-1], dropout, world_size=3)[0]
    launch(preempted, path, True, dropout, world_size=3)
    gap = (launch(finish, path, dropout, world_size=ranks, device=device_type)[0] - on_three).norm()
    assert (gap > 0.01) if ranks == 2 and dropout else (gap < 1e-10), gap
    verdict = "equal up to rounding" if gap < 1e-10 else "different weights"
    print(f"from 3 ranks to {ranks}, dropout {dropout}: {verdict}")
scratch.cleanup()

# %%
# The batches are the same every time. But three streams of random numbers can't be dealt out to two
# ranks, so with dropout you get a valid run and not the same one. Choose a batch that divides by
# every world size you allow. If the larger shares don't fit in memory, accumulate gradients, as in
# :lesson:`batch_size`.
#
# Why only up to rounding, even from three ranks to three? A new DDP rearranges its buckets of
# gradients after its first step, so that one step can add them up in another order. With two ranks
# the order can't matter.
#
# In depth: how often to save
# ---------------------------
# Say that a save pauses training for :math:`t_\text{save}`, you save after every
# :math:`t_\text{interval}` of training, and the job fails every :math:`t_\text{fail}` on average.
# Each interval costs one save, and each failure half an interval on average. So the share of your
# time that is lost is about
#
# .. math::
#
#    \frac{t_\text{save}}{t_\text{interval}} + \frac{t_\text{interval}}{2\,t_\text{fail}}.
#
# The product of the two terms doesn't depend on the interval, so their sum is least when they are
# equal:
#
# .. math::
#
#    t_\text{interval} = \sqrt{2\,t_\text{save}\,t_\text{fail}}.
#
# This is the `Young/Daly formula <https://hal.inria.fr/hal-02514107>`_, which assumes that a save
# is much shorter than the time between failures. Take made-up figures: a save needs two minutes,
# and each machine fails once a year. Any one failure stops the whole job, so a job on 512 machines
# fails every 1,027 minutes. It should save every :math:`\sqrt{2 \cdot 2 \cdot 1027} = 64` minutes,
# and loses 3% of its time to each term. Rough figures will do: at half or twice that interval, the
# loss is only a quarter larger.
#
# The time to restart is lost on top of this, whatever the interval. To lose less, shorten the
# pause, with the ``async_save`` of :lesson:`sharded_checkpoints`. Next, :lesson:`capacity_planning`
# works out what a job needs before you ask for the machines.
#
# Exercise
# --------
# Randomness can survive a change of ranks, if it belongs to the sample and not to the rank. Then
# there is no random state to save. Write the noise for a data augmentation: four normal numbers for
# each sample, which depend on the epoch and the sample's index in the data, and on nothing else.


def noise(epoch: int, indices: list[int]) -> Tensor:
    """A CPU tensor of shape (len(indices), 4)."""
    raise NotImplementedError


# %%
# The check deals out the samples over two ranks, and then three, whose global generators differ.


def test_noise() -> None:
    torch.manual_seed(dist.get_rank())
    before, indices = torch.get_rng_state(), list(range(len(job.data)))
    whole = torch.stack([noise(epoch, indices) for epoch in range(3)])
    assert whole.shape[1:] == (len(indices), 4), f"the noise has shape {tuple(whole.shape[1:])}"
    assert abs(whole.mean()) < 0.15 and abs(whole.std() - 1) < 0.15, "it is not standard normal"
    assert torch.equal(before, torch.get_rng_state()), "the global generator was disturbed"
    rank_0s = whole.to(current_device(), copy=True)
    dist.broadcast(rank_0s, src=0)
    mine = indices[dist.get_rank() :: dist.get_world_size()]
    assert torch.equal(noise(1, mine), rank_0s[1, mine].cpu()), (
        "a sample's noise depends on its rank, or on the rest of its batch"
    )
    rows = whole.flatten(0, 1)
    assert len(rows.unique(dim=0)) == len(rows), "the same noise comes up for two samples or epochs"


check(test_noise)

# %%
# .. dropdown:: Solution
#
#    Give every pair of epoch and sample its own seed, in a generator made for the purpose.
#
#    .. code-block:: python
#
#       def noise(epoch: int, indices: list[int]) -> Tensor:
#           seeded = [torch.Generator().manual_seed(epoch * len(job.data) + i) for i in indices]
#           return torch.stack([torch.randn(4, generator=g) for g in seeded])
#
# .. dropdown:: A plausible wrong answer
#
#    Seeding by the epoch survives a restart with the same ranks. But a sample's noise then depends
#    on its place in the rank's share, which changes with the number of ranks.
#
#    .. code-block:: python
#
#       def noise(epoch: int, indices: list[int]) -> Tensor:
#           return torch.randn(len(indices), 4, generator=torch.Generator().manual_seed(epoch))
