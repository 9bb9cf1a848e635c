"""
More than one machine
=====================

Your script trains on all the devices of one machine, and now you have two machines. How do their
processes find each other, and what breaks when they no longer share a disk?

You will run the DDP script as one job on two machines, get a Slurm script to copy, and see which
connections a job opens. One computer plays both machines, so you need no cluster and no special
rights. Read :lesson:`ddp_basics` first.
"""

# %%
# The same script, on two machines
# --------------------------------
# Nothing in the ladder's DDP script mentions machines, and nothing in it has to change.

from everyrank import examples

examples.show("ladder/ddp.py")

# %%
# Only the command does. ``torchrun`` can't start a process on another machine. You, or a scheduler,
# start one ``torchrun`` on each machine, or *node* in its terms. That process is the machine's
# *agent*. The agents meet at an address that you give to all of them, and work out who gets which
# ranks. Each then starts its own ranks, which ``torchrun`` calls *workers*. The meeting is the
# *rendezvous*:
#
# .. code-block:: bash
#
#    # on machine A
#    torchrun --nnodes 2 --nproc-per-node 2 --master-addr A --master-port 29500 --node-rank 0 ddp.py
#    # on machine B
#    torchrun --nnodes 2 --nproc-per-node 2 --master-addr A --master-port 29500 --node-rank 1 ddp.py
#
# To try that on one computer, use two terminals, write ``127.0.0.1`` for ``A``, and set
# ``EVERYRANK_DEVICE=cpu``, or both machines would claim device 0. So do we, and run each command in
# a folder that stands for its machine's disk.

import contextlib
import random
import socket
import tempfile
from pathlib import Path

scratch = tempfile.TemporaryDirectory()
disks = {machine: Path(scratch.name, machine) for machine in "AB"}
for disk in disks.values():
    disk.mkdir()


def free_port() -> int:
    """Pick below the range that the system hands out, so it stays free while torchrun starts."""
    for port in random.sample(range(20000, 30000), 20):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("found no free port on 127.0.0.1")


def run_agents(script: str, **flags: str) -> list[str]:
    """Run torchrun on each machine, with that machine's flags, and return what each printed."""
    start = "EVERYRANK_DEVICE=cpu torchrun --nnodes 2"
    return examples.run_together({disks[name]: f"{start} {flags[name]} {script}" for name in flags})


def numbered() -> dict[str, str]:
    meeting = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    return {"A": f"{meeting} --node-rank 0", "B": f"{meeting} --node-rank 1"}


on_a, on_b = run_agents("ddp.py", **numbered())
print(on_a, end="")
one_device = examples.run("EVERYRANK_DEVICE=cpu python one_device.py")
assert examples.losses(on_a) == examples.losses(one_device) and "loss" not in on_b

# %%
# Those are the losses of one device. They appear on machine A alone, because rank 0 is there.
#
# A Slurm script to copy
# ----------------------
# On most clusters Slurm chooses the machines. ``sbatch`` runs a script once, on one of them, and
# ``srun`` in that script starts a command on all of them. Ask for one task on each node, the agent,
# and leave the workers to it. This script does that, with a rendezvous that needs no
# ``--node-rank``, as `Letting the agents number themselves`_ explains.

examples.show("train.sbatch")

# %%
# Add your site's ``--partition`` and ``--account``. The port comes from the job's number, so two
# jobs are unlikely to want the same one. ``--kill-on-bad-exit`` stops all the nodes when one agent
# fails, where they might otherwise wait for it at your expense. :doc:`/cluster` has commands for
# ``srun`` alone and for ``mpirun``.
#
# Who gets which rank
# -------------------
# To look inside such a job, we have each worker report the variables that its agent gave it, its
# weights, and its open TCP connections.

examples.show("where_am_i.py", "main")

# %%
# Predict: what are the rank and the local rank of machine B's first worker?

import json

outputs = run_agents("where_am_i.py", **numbered())
reports = []
for name, output in zip(disks, outputs, strict=True):
    lines = [line for line in output.splitlines() if line.startswith("{")]
    reports += [json.loads(line) | {"machine": name} for line in lines]
reports.sort(key=lambda report: report["RANK"])

columns = ["machine", "GROUP_RANK", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"]
print(*columns, sep="  ")
for report in reports:
    print(*(f"{report[column]:>{len(column)}}" for column in columns), sep="  ")
places = [(r["machine"], r["LOCAL_RANK"]) for r in reports]
assert places == [("A", 0), ("A", 1), ("B", 0), ("B", 1)]

# %%
# On one machine the rank and the local rank are equal, so mixing them up does no harm until today.
# ``RANK``, the *global rank*, is unique in the job: use it to choose a share of the data, and for
# what must happen once. ``LOCAL_RANK`` starts again on each machine: use it to choose a device, and
# for what must happen once per machine. ``GROUP_RANK`` is the machine's number, and has nothing to
# do with process groups.
#
# Who talks to whom
# -----------------
# At the meeting address is a *store*, a small key-value server, here inside agent A. Each worker
# opens a port of its own, writes its address into the store, and reads the others'. Match the two
# ends of every reported connection, and you have a map of the job.

owner = {(mine, theirs): r["RANK"] for r in reports for mine, theirs in r["ports"]}
to_store = {rank for (_, theirs), rank in owner.items() if theirs == reports[0]["MASTER_PORT"]}
pairs = [(rank, owner[ports[::-1]]) for ports, rank in owner.items() if ports[::-1] in owner]
direct = {(a, b) for a, b in pairs if a < b}
assert to_store == {0, 1, 2, 3}
assert direct == {(a, b) for a in range(4) for b in range(a + 1, 4)}
crossing = {(a, b) for a, b in direct if reports[a]["machine"] != reports[b]["machine"]}

# %%
# All four ranks reach the store, and every pair of them has a connection of its own.

from everyrank import figures

fig, ax = figures.subplots(figsize=(6.4, 3.2))
spot = {r["RANK"]: (1.6 + 2.2 * r["GROUP_RANK"], 1 - r["LOCAL_RANK"]) for r in reports}
store = (0.25, 0.5)
for machine, left, right in [("A", -0.2, 2.2), ("B", 3.2, 4.4)]:
    ax.fill_between([left, right], -0.25, 1.25, color="0.93", linewidth=0)
    ax.text((left + right) / 2, -0.3, f"machine {machine}", ha="center", va="top")
for rank in to_store:
    (setup,) = ax.plot(*zip(store, spot[rank], strict=True), ":", color="0.4", linewidth=1.2)
for a, b in direct:
    (tensors,) = ax.plot(*zip(spot[a], spot[b], strict=True), color="0.1", linewidth=1.8)
for rank, (x, y) in spot.items():
    box = {"boxstyle": "round,pad=0.4", "fc": "white", "ec": figures.rank_color(rank), "lw": 3}
    ax.text(x, y, f"rank {rank}", ha="center", va="center", bbox=box)
ax.text(*store, "store", ha="center", va="center", bbox={"boxstyle": "square", "fc": "white"})
labels = ["setup, on the port that you chose", "tensors, on ports that the system chose"]
fig.legend([setup, tensors], labels, loc="outside lower center", ncols=2)
ax.set(title="Ranks meet at the store, then connect to each other", ylim=(-0.45, 1.3))
ax.set_axis_off()
figures.show(
    fig,
    alt=f"Two machines with two ranks each. All {len(to_store)} ranks connect to a store on "
    f"machine A. {len(direct)} more connections join every pair of ranks, and {len(crossing)} of "
    "them cross between the machines.",
)

# %%
# No gradient passes through the store. So a job can get through the rendezvous and still fail to
# connect, for two common reasons.
#
# **A firewall.** Opening the one port that you chose is not enough. The machines must reach each
# other on any port. Keep that network private: neither the store nor the ranks ask who is calling.
#
# **The wrong network interface.** A machine has several: loopback, Ethernet, perhaps InfiniBand or
# a container's bridge. Gloo offers the address that the machine's own name resolves to. Debian and
# Ubuntu often map that name to ``127.0.1.1``, so each rank tells the others to call it on *their*
# loopback, and you get ``Gloo connectFullMesh failed``. NCCL chooses an interface by its name, and
# may pick one that leads nowhere. Tell both which to use, on every machine:
#
# .. code-block:: bash
#
#    ip -brief address    # which interface is on the network that the machines share?
#    export GLOO_SOCKET_IFNAME=eth0 NCCL_SOCKET_IFNAME=eth0
#
# Our two machines share one loopback, so they can't show this failure. On real ones, start
# ``-m everyrank doctor`` in place of your script, and it lists the address of each rank. See
# :doc:`/doctor`.
#
# Letting the agents number themselves
# ------------------------------------
# Our rendezvous was *static*: we numbered the machines, and each needed its own command.
# With ``--rdzv-backend c10d`` all run the same command, and the agents number themselves. That
# suits a scheduler, and lets a job regroup when a machine is replaced. ``--rdzv-endpoint`` is the
# meeting address, and ``--rdzv-id`` a name for the job.
#
# The agents then ignore ``--node-rank`` and sort themselves by name, so **rank 0 need not be on the
# machine where they met**. A machine knows from its own name whether it hosts the store; if it gets
# that wrong, tell it with ``--rdzv-conf is_host=1``. Machines may also have different numbers of
# workers, and then ``RANK % LOCAL_WORLD_SIZE`` is not the local rank. Read the variables, and don't
# compute them.
#
# Without a shared disk
# ---------------------
# The same path may now name a different file on each machine.
#
# **Data.** On one machine, rank 0 downloads the data while the others wait at a barrier. On two,
# that job belongs to *local* rank 0. Unless the disk is shared after all: then the machines would
# write over each other, and it is global rank 0's again. The copies must be identical and in the
# same order, because ``DistributedSampler`` hands out only indices. Sort your lists of files: two
# disks need not list a folder alike.
#
# **Checkpoints.** A missing data file at least raises an error. A missing checkpoint doesn't,
# because scripts resume with "load it if it exists". Here rank 0 saves after five steps, and a
# second job takes five more. Of four ranks from ``launch``, ranks 0 and 1 see A's folder, and ranks
# 2 and 3 see B's.

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from everyrank import check, current_device, launch


def my_disk() -> Path:
    disk = disks["AB"[dist.get_rank() // 2]]
    disk.mkdir(parents=True, exist_ok=True)
    return disk


def five_steps(name: str, broadcast: bool) -> torch.Tensor:
    torch.manual_seed(0)
    x, model = torch.randn(16, 4).to(current_device()), nn.Linear(4, 1).to(current_device())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    path = my_disk() / name
    reads = dist.get_rank() == 0 or not broadcast
    saved = [torch.load(path, map_location="cpu") if reads and path.exists() else None]
    if broadcast:
        dist.broadcast_object_list(saved, src=0)
    if saved[0] is not None:
        model.load_state_dict(saved[0]["model"])
        optimizer.load_state_dict(saved[0]["optimizer"])

    ddp, x = DistributedDataParallel(model), x.chunk(dist.get_world_size())[dist.get_rank()]
    for _ in range(5):
        optimizer.zero_grad()
        (ddp(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
    if dist.get_rank() == 0:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
    return model.weight.detach()


for _ in range(2):  # One rank always finds its own checkpoint.
    (alone,) = launch(five_steps, "alone.pt", False, world_size=1)
for broadcast, label in [(False, "every rank reads"), (True, "rank 0 reads and broadcasts")]:
    for _ in range(2):
        weights = launch(five_steps, f"{broadcast}.pt", broadcast, world_size=4)
    machines_agree = torch.equal(weights[0], weights[2])
    correct = [torch.allclose(weight, alone, atol=1e-5) for weight in weights]
    assert machines_agree == broadcast and correct == [broadcast] * 4
    print(f"{label}: machines {'agree' if machines_agree else 'differ'}, {sum(correct)} of 4 right")
scratch.cleanup()

# %%
# Machine B found no file and began afresh. DDP hid that by copying rank 0's weights, but nothing
# copied the momentum, so the machines took different steps from the same gradients. Had the file
# held a step counter, their loops would also have ended at different times, and the job would hang.
#
# So let one rank decide, and tell the rest. That leaves two cases for a shared disk or an object
# store. Rank 0 may land on another machine next time, or its machine may be the one that died. And
# in :lesson:`sharded_checkpoints` every rank writes a file of its own, which any rank may need
# when loading.
#
# Links between machines are usually slower than those inside one, so keep the busiest groups within
# a machine, as in :lesson:`groups_and_meshes`. And the more machines you use, the likelier it is
# that one fails during a run. The next lesson, :lesson:`fault_tolerance`, makes a job survive that.
#
# Exercise
# --------
# To survive the loss of a disk, let every machine save its own copy of each checkpoint. After a
# crash the disks may hold different steps, since a save can fail on one machine alone. Find the
# step to resume from.


def step_to_resume(mine: list[int]) -> int | None:
    """The newest step that every rank has, or None. ``mine`` is what this rank's disk holds."""
    raise NotImplementedError


# %%
# The check runs on two ranks and on three. Each in turn has a disk that differs from the others'.


def test_step_to_resume() -> None:
    cases = [
        ([100, 200, 300], [100, 200], 200),  # The others' disks, the odd one, and the step.
        ([100, 200, 400], [100, 200, 300], 200),
        ([900, 1000, 80], [1000, 80, 900], 1000),
        ([100], [200], None),
        ([100], [], None),
        ([0], [0, 100], 0),
    ]
    ranks = range(dist.get_world_size())
    for usual, odd, expected in cases:
        for odd_rank in ranks:
            held = [odd if rank == odd_rank else usual for rank in ranks]
            step = step_to_resume(held[dist.get_rank()].copy())
            assert step == expected, f"with {held} on the disks, you chose {step}, not {expected}"


check(test_step_to_resume)

# %%
# .. dropdown:: Solution
#
#    Every rank sees every list, so all reach the same decision.
#
#    .. code-block:: python
#
#       def step_to_resume(mine: list[int]) -> int | None:
#           lists = [None] * dist.get_world_size()
#           dist.all_gather_object(lists, mine)
#           return max(set(mine).intersection(*lists), default=None)
#
# .. dropdown:: A plausible wrong answer
#
#    The oldest of the newest steps is right if a machine has only fallen behind. If one skipped a
#    save, it is asked for a file that it doesn't have.
#
#    .. code-block:: python
#
#       def step_to_resume(mine: list[int]) -> int | None:
#           newest = torch.tensor(max(mine, default=-1), device=current_device())
#           dist.all_reduce(newest, dist.ReduceOp.MIN)
#           return int(newest) if newest >= 0 else None
