"""
Surviving a failure
===================

A long job on many machines will lose one of them. How do you make it carry on as if nothing had
happened?

You will find out what a checkpoint must hold, kill two ranks under ``torchrun`` and still get the
weights of an unbroken run, bit for bit. Then you will stop on a cluster's warning, resume with
fewer ranks, and work out how often to save. Read :lesson:`ddp_basics` and :lesson:`multi_node`
first. The failures here are made on purpose, so run this lesson on one machine.
"""

# %%
# A run with a memory
# -------------------
# When one rank dies, the others can't finish their next collective. The usual remedy is blunt:
# stop them all, start new ones, and load the last *checkpoint*, a saved copy of the run's state.
# That is exact if the checkpoint has everything that one step hands to the next. This small run
# has Adam, a falling learning rate, dropout and shuffled data.

import contextlib
import os
import signal
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, TensorDataset

from everyrank import DeadlockError, check, current_device, figures, init_distributed, launch

STEPS, BATCH = 30, 12  # BATCH counts the samples of all ranks together.
torch.manual_seed(0)
inputs = torch.randn(96, 8, dtype=torch.float64)
data = TensorDataset(inputs, inputs[:, :4].argmax(dim=1))


class Run:
    def __init__(self, dropout: float = 0.2) -> None:
        torch.manual_seed(0)
        layers = nn.Linear(8, 32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 4)
        self.model = nn.Sequential(*layers).to(current_device(), torch.float64)
        self.ddp = DistributedDataParallel(self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.02)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda t: 1 - t / STEPS)
        self.step = self.samples_seen = 0
        torch.manual_seed(1 + dist.get_rank())

    def advance(self) -> None:
        epoch, done = divmod(self.samples_seen, len(data))
        sampler: DistributedSampler[Any] = DistributedSampler(data)
        sampler.set_epoch(epoch)
        ranks = dist.get_world_size()
        mine = list(sampler)[done // ranks : (done + BATCH) // ranks]
        x, y = (tensor.to(current_device()) for tensor in data[mine])
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.ddp(x), y).backward()
        self.optimizer.step()
        self.scheduler.step()
        self.step += 1
        self.samples_seen += BATCH

    def weights(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.model.parameters()).detach().cpu()


def history(run: Run, until: int = STEPS) -> Tensor:
    """Train up to a step, and return the weights after each step on the way."""
    weights = []
    while run.step < until:
        run.advance()
        weights.append(run.weights())
    return torch.stack(weights)


unbroken = launch(lambda: history(Run()))[0]

# %%
# What a checkpoint needs
# -----------------------
# Under DDP all ranks have the same model, optimizer and scheduler, so rank 0's will do. But each
# rank has its own random number generators, one for the CPU and one for its accelerator, and we
# gather their states. That makes ``snapshot`` a collective: every rank must call it, at the same
# step. The order of the data follows from the epoch, so one count gives the position in it.

State = dict[str, Any]


def generators() -> list[Any]:
    device = current_device()
    return [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]


def snapshot(run: Run) -> State:
    random: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(random, [module.get_rng_state() for module in generators()])
    return {
        "step": run.step,
        "model": run.model.state_dict(),
        "optimizer": run.optimizer.state_dict(),
        "scheduler": run.scheduler.state_dict(),
        "random state": random,
        "data position": run.samples_seen,
    }


def restore(run: Run, state: State) -> None:
    run.step, run.samples_seen = state["step"], state["data position"]
    run.model.load_state_dict(state["model"])
    run.optimizer.load_state_dict(state["optimizer"])
    run.scheduler.load_state_dict(state["scheduler"])
    if dist.get_rank() < len(state["random state"]):  # An added rank keeps its own seed.
        for module, saved in zip(generators(), state["random state"][dist.get_rank()], strict=True):
            module.set_rng_state(saved)


# %%
# Restore last, when everything is built: making a model draws random numbers, and making a
# scheduler sets the optimizer's learning rate.
#
# Is every piece needed? We stop after ten steps, and resume on new ranks with one piece at a time
# left as a new run has it. Which would you expect to get away with?

STOP = 10


def first_part() -> State:
    run = Run()
    history(run, until=STOP)
    return snapshot(run)


def resume(state: State, without: str | None) -> Tensor:
    run = Run()
    restore(run, state | {without: snapshot(run)[without]} if without else state)
    return history(run)


checkpoint = launch(first_part)[0]
exact = launch(resume, checkpoint, None)
assert all(torch.equal(weights, unbroken[STOP:]) for weights in exact)

fig, ax = figures.subplots(figsize=(6.4, 3.2))
later = range(STOP + 1, STEPS + 1)
styles = {"optimizer": "-", "scheduler": "--", "random state": ":", "data position": "-."}
for piece, style in styles.items():
    distance = (launch(resume, checkpoint, piece)[0] - unbroken[STOP:]).norm(dim=1)
    assert distance[-1] > 0.01, piece
    ax.plot(later, distance, style, color="0.15", label=f"no {piece}")
ax.plot(later, (exact[0] - unbroken[STOP:]).norm(dim=1), color="0.6", lw=3, label="everything")
ax.set(xlabel="step", xticks=range(STOP, STEPS + 1, 5), ylabel="distance between weights")
ax.set_title("Leave out any piece, and it is another run")
ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
figures.show(
    fig,
    alt="Distance from the unbroken run after resuming. It is zero with the whole checkpoint, and "
    "grows without the optimizer, the scheduler, the random state or the data position.",
)

# %%
# None of them raised an error. Without the optimizer, Adam forgets its averages. Without the
# scheduler, the learning rate climbs back. Without the position, the first samples come again, so a
# job that often restarts may never see the last ones. Other dropout masks are as good as the
# original ones, but with them you lose this exact comparison, which finds the other three bugs.
#
# Your run may have more state: a ``GradScaler``, an average of the weights, the generators of
# Python and NumPy. And a ``DataLoader`` draws a seed from the global generator whenever you start
# iterating over it, as you will after a restart, unless you give it a ``generator`` of its own.
#
# A save that is cut short
# ------------------------
# ``torch.save(state, path)`` begins by emptying the file. Fail then, and you have neither the old
# checkpoint nor the new. A save should be *atomic*: it happens entirely or not at all. So write
# another file in the same folder, and rename it, which the file system does in one move. ``fsync``
# puts the bytes on the disk first, in case the whole machine goes down.


def save(state: State, path: Path) -> None:
    unfinished = path.with_suffix(".unfinished")
    with unfinished.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(unfinished, path)


# %%
# To fail at just the wrong moment, we hide a trap in the state. It goes off while being saved.


class Trap:
    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def __reduce__(self) -> Any:
        self.action()


def disk_full() -> None:
    raise OSError("No space left on device")


def after_a_failed_save(write: Callable[[State, Path], None], path: Path) -> str:
    write(checkpoint, path)
    with contextlib.suppress(OSError):
        write(checkpoint | {"step": STOP + 5, "trap": Trap(disk_full)}, path)
    try:
        return f"step {torch.load(path)['step']}"
    except RuntimeError:
        return "unreadable"


scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)  # On several machines, this must be on a disk that they share.
in_place, renamed = (after_a_failed_save(write, folder / "a.pt") for write in (torch.save, save))
assert (in_place, renamed) == ("unreadable", f"step {STOP}")
print(f"The checkpoint after a failed save. In place: {in_place}. With a rename: {renamed}.")

# %%
# A model too large for one rank is saved as a folder of pieces. :lesson:`sharded_checkpoints`
# shows how, and how to tell a finished folder from an unfinished one.
#
# Killing ranks under torchrun
# ----------------------------
# The loop has no code for handling failures. It always begins by looking for a checkpoint, so the
# same command starts the run and resumes it. ``after_step`` lets us interfere, and may ask the
# loop to save and stop.

EVERY = 5


def train(path: Path, after_step: Callable[[Run], bool], dropout: float = 0.2) -> State:
    run, stop = Run(dropout), False
    if path.exists():
        restore(run, torch.load(path, map_location="cpu"))
    while run.step < STEPS and not stop:
        run.advance()
        stop = after_step(run)
        if stop or run.step % EVERY == 0:
            state = snapshot(run)
            if dist.get_rank() == 0:
                save(state, path)
    return {"step": run.step, "weights": run.weights()}


# %%
# ``torchrun --max-restarts 2`` watches its ranks. When one fails, it stops the others and runs the
# script again from the top, up to twice, counting in ``TORCHELASTIC_RESTART_COUNT``. We use both
# restarts. First rank 1 is killed between two checkpoints, and then rank 0 in the middle of a save.
# ``SIGKILL`` can't be caught, so neither gets to tidy up.

KILLED_AT = 13, 20


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def sabotage(path: Path, attempt: int, run: Run) -> bool:
    dist.barrier()  # An accelerator may only have queued the step. Log it once it is done.
    if dist.get_rank() == 0:
        remains = path.with_suffix(".unfinished").exists()
        with path.with_suffix(".log").open("a") as log:
            print(attempt, run.step, int(remains), file=log)
    dist.barrier()  # The step is in the log before anyone dies.
    if (attempt, run.step, dist.get_rank()) == (0, KILLED_AT[0], 1):
        die()
    if (attempt, run.step) == (1, KILLED_AT[1]):
        state = snapshot(run)
        if dist.get_rank() == 0:
            save(state | {"trap": Trap(die)}, path)
    return False


# %%
# ``main`` is what your ``train.py`` would hold, with the helper of :lesson:`devices` for its setup.


def main(job: Path, device_type: str) -> None:
    attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
    init_distributed(device_type)
    path = job / "checkpoint.pt"
    torch.save(train(path, partial(sabotage, path, attempt)), job / f"result-{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


# %%
# The option that matters below is ``--max-restarts``. The rest is scaffolding: ``main`` lives in a
# cell, so it travels as a pickle. We start the job from a ``launch`` of one rank, so that there is
# only one even if this lesson itself runs under ``torchrun``. Three rounds of importing torch take
# a while.

import socket
import subprocess
import sys

import cloudpickle


def run_torchrun(job: Path, program: bytes) -> tuple[list[State], Tensor]:
    job.mkdir()
    (job / "main.pickle").write_bytes(program)
    (job / "train.py").write_text("import pickle; pickle.load(open('main.pickle', 'rb'))()")
    outer = ("RANK", "LOCAL_", "WORLD_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "PET_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(outer)}
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    env |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "TMPDIR": str(job)}
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--max-restarts=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    command += ["--rdzv-conf=store_type=file", f"--rdzv-endpoint={job / 'rendezvous'}", "train.py"]
    done = subprocess.run(command, cwd=job, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    log = torch.tensor([int(n) for n in (job / "checkpoint.log").read_text().split()]).view(-1, 3)
    return [torch.load(job / f"result-{rank}.pt") for rank in range(2)], log


device_type = launch(current_device)[0].type
program = cloudpickle.dumps(partial(main, folder / "job", device_type))
results, log = launch(run_torchrun, folder / "job", program, world_size=1)[0]
attempts = [log[log[:, 0] == attempt, 1].tolist() for attempt in range(3)]

assert [steps[-1] for steps in attempts] == [*KILLED_AT, STEPS]
assert [steps[0] - 1 for steps in attempts[1:]] == [(k - 1) // EVERY * EVERY for k in KILLED_AT]
assert log[log[:, 0] == 2][0, 2], "the last attempt should find the remains of the killed save"
assert all(torch.equal(result["weights"], unbroken[-1]) for result in results)
print(f"Two kills, {len(log)} steps computed for {STEPS}, and exactly the unbroken run's weights.")

# %%
# The job's log shows what the failures cost.

# sphinx_gallery_thumbnail_number = 2
fig, ax = figures.subplots(figsize=(6.4, 2.7))
for attempt, steps in enumerate(attempts):
    kept = attempts[attempt + 1][0] - 1 if attempt < 2 else STEPS
    saves = [step for step in steps if step % EVERY == 0 and step <= kept]
    ax.barh(attempt, kept - steps[0] + 1, 0.4, steps[0] - 1, color="0.75")
    ax.barh(attempt, steps[-1] - kept, 0.4, kept, color="white", edgecolor="0.5", hatch="///")
    ax.scatter(saves, [attempt] * len(saves), marker="s", color="0.1", zorder=3)
for attempt, (rank, when) in enumerate([(1, "killed"), (0, "killed\nwhile saving")]):
    end = attempts[attempt][-1]
    ax.scatter(end, attempt, marker="X", s=130, color=figures.rank_color(rank), zorder=3)
    ax.text(end + 1, attempt, f"rank {rank} {when}", va="center")
ax.set(xlabel="step (squares: checkpoints, hatched: lost work)", xlim=(0, STEPS + 1))
ax.set(ylabel="attempt", yticks=range(3), ylim=(2.5, -0.5))
ax.set_title("Each attempt goes on from the last whole checkpoint")
figures.show(
    fig,
    alt="Three attempts as bars along the steps. The first two end in a kill, and their steps "
    "after the last whole checkpoint are lost. The next attempt starts from that checkpoint.",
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
#    to connect. So we ran ``torchrun`` with ``--rdzv-backend c10d`` and
#    ``TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1``: rank 0 then opens a new store for each attempt. On
#    several machines, also call plain ``init_process_group()``. The helper files its addresses
#    under the number of the attempt, and each machine counts its own restarts.
#
# Stopping on a warning
# ---------------------
# *Preemption* is the cluster taking your machines back for another job. It may warn you first:
# `Slurm <https://slurm.schedmd.com/preempt.html>`_ sends ``SIGTERM``, and ``SIGKILL`` after a
# grace time, if your administrators have set one. Save in between, and you lose no work.
#
# Don't save in the signal handler, which may run halfway through the optimizer's step. Set a flag,
# and look at it between steps. But signals don't reach all ranks at the same instant. Here rank 1
# gets its ``SIGTERM`` just before it looks, and rank 0 a step later.

WARNED_AT = 12


def preempted(path: Path, agree: bool, dropout: float = 0.2) -> State:
    warned = False

    def on_sigterm(*_: object) -> None:
        nonlocal warned
        warned = True

    def should_stop(run: Run) -> bool:
        if run.step == WARNED_AT + (dist.get_rank() != 1):
            signal.raise_signal(signal.SIGTERM)  # We play the cluster.
        flag = torch.tensor(int(warned), device=current_device())
        if agree:
            dist.all_reduce(flag, dist.ReduceOp.MAX)
        return bool(flag)

    previous = signal.signal(signal.SIGTERM, on_sigterm)
    try:
        return train(path, should_stop, dropout)
    finally:
        signal.signal(signal.SIGTERM, previous)


# Under torchrun, srun or mpirun, every launch reuses the job's processes, and can't stop a hang.
if launch(os.getpid, device="cpu") == launch(os.getpid, device="cpu"):
    print("Left out, because it would hang this job. Run the lesson with python to see it.")
else:
    try:
        launch(preempted, folder / "alone.pt", False, device="cpu")  # Where hangs are explained.
    except DeadlockError as error:
        print(str(error).splitlines()[0])
    else:
        raise AssertionError("ranks that stop at different steps should not get through")
    assert torch.load(folder / "alone.pt")["step"] < WARNED_AT

# %%
# Rank 1 went to gather the random states while rank 0 went on to average gradients. ``launch``
# notices; a real job would hang or crash, and save nothing. The ranks must *agree* on the step.
# With an all-reduce of the flag, they all stop as soon as any has been warned.

stopped = launch(preempted, folder / "agreed.pt", True)
assert [result["step"] for result in stopped] == [WARNED_AT] * 2


def finish(path: Path, dropout: float = 0.2) -> Tensor:
    assert torch.load(path)["step"] == WARNED_AT
    return train(path, lambda run: False, dropout)["weights"]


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
# fixes the global batch, so fewer ranks take more samples each. And it counts its
# position in samples of the whole job, which means the same to any number of ranks. We stop three
# ranks, and resume on three or on two. Which runs end where three unbroken ranks would?

# Saved generators fit one type of device, so the two ranks must use the type that three get.
device_type = launch(current_device, world_size=3)[0].type
for ranks, dropout in [(3, 0.2), (2, 0.0), (2, 0.2)]:
    path = folder / f"{ranks}-{dropout}.pt"
    on_three = launch(lambda p: history(Run(p))[-1], dropout, world_size=3)[0]
    launch(preempted, path, True, dropout, world_size=3)
    gap = (launch(finish, path, dropout, world_size=ranks, device=device_type)[0] - on_three).norm()
    assert (gap > 0.01) if ranks == 2 and dropout else (gap < 1e-10), gap
    verdict = "equal up to rounding" if gap < 1e-10 else "different weights"
    print(f"from 3 ranks to {ranks}, dropout {dropout}: {verdict}")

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
# How often to save
# -----------------
# Say that a save pauses training for a time :math:`C`, you save after every :math:`T` of training,
# and the job fails every :math:`M` on average. Saving takes about :math:`C/T` of your time, and a
# failure loses half an interval on average, which takes :math:`T/2M`. The sum is least at
#
# .. math::
#
#    T = \sqrt{2CM},
#
# which is known as the `Young/Daly formula <https://hal.inria.fr/hal-02514107>`_. It assumes that
# :math:`C` is much less than :math:`M`. To test it, we simulate failures at random times, with
# made-up figures: a save takes two minutes, and each machine fails once a year on average. Any
# one failure stops the whole job.

SAVE, YEAR = 2.0, 365 * 24 * 60.0  # minutes
lifetimes = torch.empty(20_000).exponential_(generator=torch.Generator().manual_seed(0)).double()


def wasted(interval: float, between_failures: float) -> float:
    """The share of time that produces no saved work."""
    up = lifetimes * between_failures
    return 1 - float(((up // (interval + SAVE)) * interval).sum() / up.sum())


fig, ax = figures.subplots()
intervals = torch.logspace(1, 3.5, 80).tolist()
for machines, style in [(512, "-"), (64, "--"), (8, ":")]:
    curve = [wasted(interval, YEAR / machines) for interval in intervals]
    best = (2 * SAVE * YEAR / machines) ** 0.5
    cost = wasted(best, YEAR / machines)
    assert cost < 1.02 * min(curve)
    print(f"{machines:3} machines: save every {best:3.0f} minutes, and lose {cost:.0%} of the time")
    ax.plot(intervals, [100 * c for c in curve], style, color="0.15", label=f"{machines} machines")
    ax.scatter(best, 100 * cost, color="0.15")
ax.set(
    xscale="log", xlabel="training between saves (minutes)", ylabel="time lost (%)", ylim=(0, 25)
)
ax.set_title("More machines must save more often (dots: the formula)")
ax.legend(frameon=False)
figures.show(
    fig,
    alt="Simulated time lost against the interval between saves, for three sizes of job. Each "
    "curve is a valley with the formula's dot at its bottom, further left for more machines.",
)
scratch.cleanup()

# %%
# The valleys are wide, so rough values of :math:`C` and :math:`M` will do. The time to restart
# is lost on top of this, whatever the interval. To lose less, shorten the pause, with the
# ``async_save`` of :lesson:`sharded_checkpoints`.
#
# Takeaways
# ---------
# - Save the model, the optimizer, the scheduler, every rank's random state and the position in the
#   data. Test by comparing a resumed run with an unbroken one. On an accelerator, exact equality
#   may need ``torch.use_deterministic_algorithms(True)``.
# - Write to another name, then rename. Start by looking for a checkpoint, and let
#   ``--max-restarts`` do the rest.
# - On ``SIGTERM``, set a flag, all-reduce it, and save between steps.
# - Count the batch and the position for the whole job, so that the number of ranks can change.
# - Save about every :math:`\sqrt{2CM}`.
#
# Next, :lesson:`capacity_planning` works out what a job needs before you ask for the machines.
#
# Exercise
# --------
# Randomness can survive a change of ranks, if it belongs to the sample and not to the rank. Then
# there is no random state to save. Write the noise for a data augmentation: four normal numbers for
# each sample, which depend on the epoch and the sample's index in ``data``, and on nothing else.


def noise(epoch: int, indices: list[int]) -> Tensor:
    """A CPU tensor of shape (len(indices), 4)."""
    raise NotImplementedError


# %%
# The check deals out the samples over three ranks, whose global generators all differ.


def test_noise() -> None:
    torch.manual_seed(dist.get_rank())
    before, indices = torch.get_rng_state(), list(range(len(data)))
    whole = torch.stack([noise(epoch, indices) for epoch in range(3)])
    assert whole.shape == (3, len(data), 4), f"one epoch's noise has shape {tuple(whole.shape[1:])}"
    assert torch.equal(before, torch.get_rng_state()), "the global generator was disturbed"
    rank_0s = whole.to(current_device(), copy=True)
    dist.broadcast(rank_0s, src=0)
    mine = indices[dist.get_rank() :: dist.get_world_size()]
    assert torch.equal(noise(1, mine), rank_0s[1, mine].cpu()), (
        "a sample's noise depends on its rank, or on the rest of its batch"
    )
    rows = whole.flatten(0, 1)
    assert len(rows.unique(dim=0)) == len(rows), "the same noise comes up for two samples or epochs"


check(test_noise, world_size=3)

# %%
# .. dropdown:: Solution
#
#    Give every pair of epoch and sample its own seed, in a generator made for the purpose.
#
#    .. code-block:: python
#
#       def noise(epoch: int, indices: list[int]) -> Tensor:
#           seeded = [torch.Generator().manual_seed(epoch * len(data) + i) for i in indices]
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
