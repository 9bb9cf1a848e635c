"""
Devices and ranks
=================

To use several devices, PyTorch runs several copies of your program. Which device does each copy
use, and how do the copies find each other?

You need to know PyTorch on one device, and nothing else. You don't need a GPU.
"""

# %%

from everyrank import examples

examples.show("hello_ranks.py")

# %%
# ``torchrun``, which comes with PyTorch, starts three copies of it on this machine.

output = examples.show_run("torchrun --standalone --nproc-per-node 3 hello_ranks.py")
assert output.count(f"the sum is {1 + 2 + 3}") == 3

# %%
# The script names no hardware: ``device`` is a GPU if there is one for each copy, and otherwise the
# CPU. If the command stalls in your terminal, the machine's name may not resolve: add
# ``--local-addr 127.0.0.1`` after ``torchrun``. On Windows, type it under WSL.
#
# What a rank is
# --------------
# Each copy is a process, with its own memory and its own device. The number of copies is the
# *world size*. Each has a number, its *rank*, counted from 0, and is itself called "a rank". Ranks
# run the same code, and tell themselves apart by ``dist.get_rank()``. They share no variables, so
# whatever one needs from another must be sent.
#
# Ranks that have connected to each other form a *process group*. A *collective* is an operation
# that all ranks of a group call together. The script has two. *All-reduce* overwrites each rank's
# tensor with the sum of all of them, and a *barrier* holds each rank until all have reached it.
#
# For small experiments, the course starts ranks without a file. ``launch`` starts ``world_size``
# processes, two by default, calls a function in each, and returns their results in rank order. Each
# gets its own copy of the function's arguments, and of the globals that it uses. Predict what these
# ranks return, and what is in ``seen`` afterwards.

import torch
import torch.distributed as dist

from everyrank import current_device, figures, launch

seen: list[int] = []


def sign_in() -> list[int]:
    seen.append(dist.get_rank())
    return seen


on_ranks = launch(sign_in, world_size=3)
assert on_ranks == [[0], [1], [2]] and seen == []
print(f"on the ranks: {on_ranks}, here: {seen}")

# %%
# Choose, bind, connect
# ---------------------
# A *launcher*, such as ``torchrun``, only starts the processes, and tells each who it is through
# environment variables such as ``RANK`` and ``WORLD_SIZE``. The rest is the work of
# ``init_distributed``, the script's one call that isn't PyTorch's. Written by hand, it is this:

examples.show("hello_ddp.py", "setup")

# %%
# Choose a type of device
# ~~~~~~~~~~~~~~~~~~~~~~~
# An *accelerator* is a device that computes alongside the CPU, such as a GPU, and
# ``torch.accelerator`` is ``torch.cuda`` without the vendor's name. ``setup`` takes the accelerator
# if there is one for each of the ``LOCAL_WORLD_SIZE`` ranks on this machine, and PyTorch can move
# its tensors between ranks. Otherwise the ranks share the CPU.
#
# Mind ``check_available=True``. Without it, ``current_accelerator`` describes the *build*, the
# package that you installed, and not the machine. On Linux, ``pip install torch`` gives you a CUDA
# build, which answers ``cuda`` even with no GPU or no driver. So the tempting
# ``current_accelerator() or "cpu"`` works on a CPU-only build, works on a GPU, and crashes in
# between, typically with ``Found no NVIDIA driver on your system``. Print these two to see which
# case is yours.

built = torch.accelerator.current_accelerator()
usable = torch.accelerator.current_accelerator(check_available=True)
assert usable == (built if torch.accelerator.is_available() else None)

# %%
# Bind to the local rank
# ~~~~~~~~~~~~~~~~~~~~~~
# To *bind* a process to a device is to make that its *current* device, the one meant by ``"cuda"``
# with no index. A process that never binds gets device 0. On the CPU there is nothing to bind.
#
# A job may span several machines, which launchers call *nodes*. Ranks are numbered across the whole
# job, but each machine numbers its own devices from 0. So a process has a second number, its *local
# rank*: its place among the ranks on its own machine. Here four ranks pretend to be on two machines
# with two devices each, and report the device that each of three rules would give them.

PER_MACHINE = 2


def claim_devices() -> dict[str, tuple[int, int]]:
    rank = dist.get_rank()
    machine, local_rank = divmod(rank, PER_MACHINE)
    return {
        "No binding": (machine, 0),
        "Bound to the rank": (machine, rank),
        "Bound to the local rank": (machine, local_rank),
    }


claims = launch(claim_devices, world_size=4)
existing = [(machine, index) for machine in range(2) for index in range(PER_MACHINE)]
correct = [rule for rule in claims[0] if [claim[rule] for claim in claims] == existing]
assert correct == ["Bound to the local rank"]

# %%

fig, axes = figures.subplots(3, 1, figsize=(5.2, 4.2), sharex=True)
for ax, rule in zip(axes, claims[0], strict=True):
    columns = [existing.index(c[rule]) if c[rule] in existing else len(existing) for c in claims]
    for rank, column in enumerate(columns):
        bar = ax.bar(column, 1, bottom=columns[:rank].count(column), alpha=0.5)
        bar[0].set(facecolor=figures.rank_color(rank), edgecolor="white")
        ax.bar_label(bar, [f"rank {rank}"], label_type="center")
    ax.set(ylim=(0, 2), yticks=[0, 1, 2], ylabel="ranks")
    ax.set_title(rule, loc="left", size=10)
names = [f"machine {machine}\ndevice {index}" for machine, index in existing]
axes[-1].set_xticks(range(len(existing) + 1), [*names, "no such\ndevice"])
fig.suptitle("Only the local rank gives each rank its own device")
figures.show(
    fig,
    alt="Four ranks on two machines. With no binding, two ranks share device 0 of each machine. "
    "Bound to the rank, ranks 2 and 3 ask for devices that don't exist. Bound to the local rank, "
    "each has its own.",
)

# %%
# With no binding, half of the devices idle, and NCCL refuses to run two ranks on one device:
# ``Multiple Ranks are using the same GPU/Partition``, or in older versions
# ``Duplicate GPU detected``. Binding to the rank is worse, because it passes every test on one
# machine, where the two numbers are equal. On the second machine it fails with
# ``invalid device ordinal``. Use the local rank to pick a device, and the rank to pick a share of
# the data.
#
# Bind before anything else touches the accelerator. A process's first use of a GPU opens a
# *context* there, the driver's state for that process, which takes up memory until the process
# ends. Whatever runs before the binding opens one on device 0, from every rank. The symptom is a
# GPU 0 that lists every process and runs out of memory first.
#
# Connect through a backend
# ~~~~~~~~~~~~~~~~~~~~~~~~~
# ``init_process_group`` waits for the other ranks. They meet at the host and port in
# ``MASTER_ADDR`` and ``MASTER_PORT``, which ``torchrun`` sets too, or at a file that all can reach,
# if you name one as ``init_method``. Its first argument is the *backend*, the library that moves
# the group's tensors between processes. Each type of device has a default one.
#
# ======================  ===========  =================================================
# Hardware                Device type  Backend
# ======================  ===========  =================================================
# Any CPU                 ``cpu``      ``gloo``
# NVIDIA's GPUs           ``cuda``     ``nccl``
# AMD's GPUs              ``cuda``     ``nccl``, which is then AMD's RCCL
# Intel's GPUs            ``xpu``      ``xccl``
# Apple's GPUs            ``mps``      None takes their tensors, so groups use the CPU.
# ======================  ===========  =================================================
#
# Don't copy this table into your code. ``get_default_backend_for_device`` looks it up, and knows
# the devices that plug-ins add as well. Only the last row needs care: for ``mps`` it answers
# ``gloo``, which can't reduce a tensor that is there. On a rank, the course's ``current_device()``
# returns the device that was chosen for it.


def my_backend() -> str:
    backend = dist.get_default_backend_for_device(current_device())
    assert backend == dist.get_backend()  # The one that this group really uses.
    return f"{current_device().type} tensors travel by {backend}"


print(launch(my_backend)[0])

# %%
# Choose the device first and the backend from it, never the other way round:
# ``dist.is_nccl_available()`` also describes the build, and can be true on a machine with no GPU.
# With ``device_id``, which refuses the CPU, NCCL connects at once and not in the first collective.
#
# The helper
# ----------
# You need not write ``setup``. :func:`~everyrank.init_distributed` takes the same steps, and comes
# from the course's helper, ``accelerator.py``. That is one file, which imports only PyTorch and the
# standard library, so copy it beside your own script. It chooses by three rules:
#
# - With no accelerator, or one without collectives such as MPS, it takes the CPU.
# - With fewer GPUs than ranks on your own machine it takes the CPU, and says so.
# - In a scheduler's job or across machines, where nobody reads that line, too few GPUs is an error.
#   So are GPUs that are counted and don't start, anywhere.
#
# Here is all of it. Read ``init_distributed``, ``best_device`` and ``join_group`` first: they are
# ``setup`` again. The rest reads the variables of Slurm's ``srun`` and ``mpirun``, and sees to it
# that ranks which were started together never train apart, or wait for each other in silence.

from pathlib import Path

from everyrank import accelerator

print(Path(accelerator.__file__).read_text(encoding="utf-8"), end="")

# %%
# ``accelerator.__file__`` says where to copy it from. Everything else in ``everyrank`` is a tool
# for learning and debugging, which your training script does without. That includes ``launch``,
# which from here on has the helper set up each rank of a lesson.
#
# In depth: porting a CUDA-only script
# ------------------------------------
# The code below scores a data set with a linear model. Each rank takes a share of the rows, and an
# all-reduce adds up their totals. Then the ranks leave the group. Each numbered line ties it to
# CUDA.
#
# .. code-block:: python
#
#    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))   # 1
#    dist.init_process_group("nccl")                        # 2
#    rank, world_size = dist.get_rank(), dist.get_world_size()
#    share = data[rank::world_size].cuda()                  # 3
#    with torch.autocast("cuda", dtype=torch.bfloat16):     # 4
#        scores = share @ weights.cuda()                    # 5
#    total = scores.float().sum()
#    dist.all_reduce(total)
#    torch.cuda.synchronize()                               # 6
#    dist.destroy_process_group()
#
# Here is its port, with the same numbers.

examples.show("score.py", "score")

# %%
# Line 6 waits for the work that is queued on the accelerator. It needs its ``if``, because the CPU
# is not an accelerator. So do ``max_memory_allocated`` and ``empty_cache``, which
# ``torch.accelerator`` also has. A CUDA build lets those two pass without a GPU, but on a CPU-only
# build both raise an error. For a call that ``torch.accelerator`` lacks,
# ``torch.get_device_module(device)`` returns the vendor's own module.
#
# The script's data are small integers, which bfloat16 holds exactly, so every rank's total must
# equal that of one plain process in float32.

output = examples.show_run("torchrun --standalone --nproc-per-node 3 score.py")
totals = [line.split(",") for line in output.splitlines() if "total" in line]
assert len(totals) == 3
assert all(together.split()[-1] == alone.split()[-1] for together, alone in totals)

# %%
# The course runs such a command as your terminal would, except that it keeps the job on loopback,
# where ``torchrun`` listens on every interface, and on Linux forks the ranks, so that they needn't
# each import PyTorch.
#
# Next, :lesson:`collectives` shows what else a group can do, and :lesson:`ddp_basics` trains a
# model.
#
# Exercise
# --------
# Suppose that your launcher sets no ``LOCAL_RANK``, and each rank knows only the number of its own
# machine. Work out the local rank: how many lower ranks are on the same machine. One all-reduce is
# enough. What is the sum of tensors that are zero everywhere but at their own rank's position?

from everyrank import check


def find_local_rank(machine: int) -> int:
    raise NotImplementedError


# %%
# ``check`` runs a test on real ranks, and says what is wrong and on which rank. This test places
# three ranks, and then four, on two machines in three ways.


def test_find_local_rank() -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    cases = [
        ([0, 0, 1, 1], [0, 1, 0, 1]),  # Each rank's machine, and each rank's local rank.
        ([0, 1, 0, 1], [0, 0, 1, 1]),
        ([1, 0, 1, 1], [0, 0, 1, 2]),
    ]
    for machines, local_ranks in cases:
        found, wanted = find_local_rank(machines[rank]), local_ranks[rank]
        assert found == wanted, f"on machines {machines[:ranks]}, it is {wanted}, not {found}"


check(test_find_local_rank, world_size=(3, 4))

# %%
# .. dropdown:: Solution
#
#    Each rank fills in its own entry of a table, and the sum is the whole table.
#
#    .. code-block:: python
#
#       def find_local_rank(machine: int) -> int:
#           rank = dist.get_rank()
#           machines = torch.zeros(dist.get_world_size(), device=current_device())
#           machines[rank] = machine
#           dist.all_reduce(machines)
#           return int((machines[:rank] == machine).sum())
#
# .. dropdown:: A plausible wrong answer
#
#    Many scripts do this. It holds only if the machines are alike and are filled one after the
#    other, but a launcher may also deal the ranks out in turn.
#
#    .. code-block:: python
#
#       def find_local_rank(machine: int) -> int:
#           return dist.get_rank() % PER_MACHINE
