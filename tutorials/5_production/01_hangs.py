"""
Hangs
=====

The job has printed nothing for ten minutes, and there is no error. What is it waiting for, and how
do you find the line?

You will cause the usual hangs, read an explanation of each, and fix it. Then you will track hangs
down with the tools that you have on any cluster: ``TORCH_DISTRIBUTED_DEBUG``,
``monitored_barrier``, Flight Recorder and py-spy. Read :lesson:`ddp_basics` first. If a job of
yours hangs right now, go to `Your own script`_, or look its error up in :doc:`/troubleshooting`.
"""

# %%
# One rule
# --------
# Collectives carry no names. A process group pairs its ranks' first calls with each other, then
# their second calls, and so on. So **every rank of a group must make the same calls, in the same
# order, on tensors that fit**. A rank can't tell a partner that is late from one that will never
# come, and waits until the group's timeout: 30 minutes on Gloo, 10 on NCCL.
#
# ``launch`` has an :doc:`explainer </explainer>` that sees all ranks at once, so it can tell, and
# raises :exc:`~everyrank.DeadlockError`. This lesson fails on purpose, so it is for one machine,
# and runs its broken programs on the CPU.

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.testing import assert_close

from everyrank import DeadlockError, current_device, figures, launch

# Under torchrun, srun or mpirun, every launch reuses the job's processes, and an abort ends them.
if launch(os.getpid, device="cpu") == launch(os.getpid, device="cpu"):
    raise SystemExit("This lesson hangs on purpose, and would hang this job. Run it with python.")


def explanation(program: Callable[..., object], *args: Any, **options: Any) -> str:
    try:
        launch(program, *args, device="cpu", **options)
    except DeadlockError as error:
        return str(error)
    raise AssertionError(f"{program.__name__} was meant to fail")


def says(text: str, *phrases: str) -> bool:
    return all(phrase in " ".join(text.split()) for phrase in phrases)


# %%
# A collective on rank 0 only
# ---------------------------
# Only rank 0 logs, so it seems thrifty to let only rank 0 compute the mean loss. Before you run
# this, predict what rank 0's all-reduce will be paired with.


def log_loss() -> None:
    loss = torch.tensor([1.0 + dist.get_rank()], device=current_device())
    if dist.get_rank() == 0:
        dist.all_reduce(loss)
        print("mean loss:", loss.item() / dist.get_world_size())
    dist.barrier()


text = explanation(log_loss)
assert says(text, "all_reduce", "barrier", "depends on `if dist.get_rank() == 0`")
print(text)

# %%
# It is paired with rank 1's barrier, because that is rank 1's first call. The explanation has three
# parts, and they are the questions to ask of any hang: where is each rank, at which call do they
# first disagree, and what made them differ? Here the fix is to communicate on every rank, and keep
# only the printing in the branch.


def log_loss_fixed() -> float:
    loss = torch.tensor([1.0 + dist.get_rank()], device=current_device())
    dist.all_reduce(loss)
    if dist.get_rank() == 0:
        print("mean loss:", loss.item() / dist.get_world_size())
    return loss.item()


assert launch(log_loss_fixed) == [3.0, 3.0]

# %%
# A rank that leaves early
# ------------------------
# The branch need not mention the rank. Each rank has its own data, so any decision made from data
# can split them: early stopping, skipping a bad batch, a ``try`` that swallows an error. From here
# on, a program's ``fixed`` argument switches its repair on.


def stop_early(fixed: bool = False) -> int:
    gradients = torch.zeros(4, device=current_device())
    for step in range(10):
        dist.all_reduce(gradients)
        loss = torch.tensor([(1 + dist.get_rank()) / (1 + step)], device=current_device())
        if fixed:
            dist.all_reduce(loss, op=dist.ReduceOp.MAX)
        if loss.item() < 0.3:
            break
    return step


text = explanation(stop_early)
assert says(text, "Rank 0 has returned", "collective 5", "a rank returned early")
print(text)
assert launch(stop_early, True) == [6, 6]

# %%
# The rank that waits is innocent, and a traceback from it would show a correct line. The fix makes
# the decision from a value that is the same on every rank.
#
# Both ranks receive first
# ------------------------
# ``recv`` blocks until its message comes. ``send`` may block until it is received, so having both
# ranks send first is no cure.


def swap(fixed: bool = False) -> int:
    other = 1 - dist.get_rank()
    mine = torch.tensor([dist.get_rank()], device=current_device())
    theirs = torch.empty_like(mine)
    if fixed:
        both = [dist.P2POp(dist.irecv, theirs, other), dist.P2POp(dist.isend, mine, other)]
        for request in dist.batch_isend_irecv(both):
            request.wait()
    else:
        dist.recv(theirs, other)
        dist.send(mine, other)
    return int(theirs)


text = explanation(swap)
assert says(text, "recv", "each rank receives first")
print(text)
assert launch(swap, True) == [1, 0]

# %%
# ``batch_isend_irecv`` starts both transfers before it waits for either.
#
# The right calls in the wrong order
# ----------------------------------
# You know the form of an explanation now, so we mostly print just the telling part. Here both
# ranks make both calls, and that is not enough.


def show_cause(text: str) -> None:
    print(text[text.index("Likely cause") :])


def exchange(fixed: bool = False) -> list[float]:
    rate = torch.tensor([0.5 if dist.get_rank() == 0 else 0.0], device=current_device())
    count = torch.ones(1, device=current_device())
    if fixed or dist.get_rank() == 0:
        dist.broadcast(rate, src=0)
        dist.all_reduce(count)
    else:
        dist.all_reduce(count)
        dist.broadcast(rate, src=0)
    return [rate.item(), count.item()]


text = explanation(exchange)
assert says(text, "broadcast", "all_reduce", "in a different order")
show_cause(text)
assert launch(exchange, True) == [[0.5, 2.0]] * 2

# %%
# In real code the order differs less visibly, as when ranks loop over a ``set`` of metric names:
# every new Python interpreter orders a set of strings in its own way. If the tensors happen to be
# alike, nothing hangs and the wrong metrics are added up. Sort the names.
#
# Object collectives follow the same rule. The receiver of a ``gather_object`` has no special
# function to call: all ranks call the same one, with different arguments. Below, the ranks disagree
# only in their second collective, because both functions begin with an all-gather of sizes
# (:lesson:`object_collectives`).


def collect(fixed: bool = False) -> list[Any]:
    names: list[Any] = [None, None]
    if dist.get_rank() == 0:
        dist.gather_object("zero", names, dst=0)
    elif fixed:
        dist.gather_object("one", None, dst=0)
    else:
        dist.all_gather_object(names, "one")
    return names


text = explanation(collect)
assert says(text, "rank 0: gather_object", "rank 1: all_gather_object")
print(text[text.index("First disagreement") :].partition("\n\n")[0])
assert launch(collect, True)[0] == ["zero", "one"]

# %%
# Collectives that you didn't write
# ---------------------------------
# The hardest hangs have no ``dist`` call in sight. **DDP all-reduces in every backward pass**, so a
# rank with one more batch than the others waits in it alone.

from contextlib import nullcontext

from torch import nn
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel


def uneven_batches(fixed: bool = False) -> torch.Tensor:
    model = nn.Linear(2, 1).to(current_device())
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
    with Join([ddp]) if fixed else nullcontext():
        for batch in torch.randn(5 + dist.get_rank(), 8, 2, device=current_device()):
            optimizer.zero_grad()
            ddp(batch).square().mean().backward()
            optimizer.step()
    return model.weight.detach()


text = explanation(uneven_batches)
assert says(text, "Rank 0 has returned", "all_reduce", "different numbers of batches")
print(text)
assert_close(*launch(uneven_batches, True))

# %%
# The count of collectives includes those with which DDP sets itself up. Inside ``Join``, a rank
# that has run out answers the others' all-reduces with zeros (:lesson:`data_and_evaluation`). It
# covers DDP's collectives, not any that you add to the loop. Giving every rank equally many
# batches, as ``DistributedSampler`` does, is simpler where you can.
#
# **DDP's forward pass broadcasts the model's buffers**, such as BatchNorm's statistics. So
# validating on rank 0 alone works until someone adds a BatchNorm layer.


def validate_on_rank_0(fixed: bool = False) -> bool:
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(current_device())
    ddp = DistributedDataParallel(model)
    batch = torch.randn(8, 2, device=current_device())
    for _ in range(2):
        ddp(batch).sum().backward()
    validated = False
    if dist.get_rank() == 0:
        ddp.eval()
        with torch.no_grad():
            validated = (ddp.module if fixed else ddp)(batch).shape == batch.shape
    dist.barrier()
    return validated


text = explanation(validate_on_rank_0)
assert says(text, "broadcast", "barrier", "call ddp.module")
show_cause(text)
assert launch(validate_on_rank_0, True) == [True, False]

# %%
# **A sharded model's full state dict is gathered from all ranks.** ``fully_shard`` (:lesson:`fsdp`)
# leaves each rank a shard of every parameter. DDP's habit of saving under ``if rank == 0`` then
# asks for shards that nobody sends.

from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def full_weights(fixed: bool = False) -> Any:
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    fully_shard(model, mesh=init_device_mesh(current_device().type, (dist.get_world_size(),)))
    if fixed or dist.get_rank() == 0:
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return None


text = explanation(full_weights)
assert says(text, "Rank 1 has returned", "only some ranks asked for a full state dict")
show_cause(text)
torch.manual_seed(0)
assert_close(launch(full_weights, True)[0], dict(nn.Linear(4, 4).state_dict()))

# %%
# **Making a group involves every rank**, even those left out of it. Ranks name each group by
# counting their calls of ``new_group``, so one that skips a call looks for its partners under the
# wrong name.


def neighbours(fixed: bool = False) -> list[int]:
    sums = []
    for pair in ([0, 1], [1, 2]):
        if fixed or dist.get_rank() in pair:
            group: Any = dist.new_group(pair)
        if dist.get_rank() in pair:
            total = torch.tensor([dist.get_rank()], device=current_device())
            dist.all_reduce(total, group=group)
            sums.append(int(total))
    return sums


text = explanation(neighbours, world_size=3)
assert says(text, "new_group was called on some ranks only")
show_cause(text)
assert launch(neighbours, True, world_size=3) == [[1], [1, 3], [3]]

# %%
# Tensors that don't fit
# ----------------------
# Each rank counts its labels, and the counts are summed. But ``bincount`` stops at the largest
# label that it meets, so the shape depends on the data.


def count_labels(fixed: bool = False) -> list[int]:
    labels = torch.tensor([[0, 3, 3], [0, 1, 7]], device=current_device())[dist.get_rank()]
    counts = labels.bincount(minlength=8 if fixed else 0)
    dist.all_reduce(counts)
    return counts.tolist()


text = explanation(count_labels)
assert says(text, "int64[4]", "int64[8]", "the shapes differ")
show_cause(text)
assert launch(count_labels, True) == [[2, 1, 0, 2, 0, 0, 0, 1]] * 2

# %%
# What does PyTorch do about it alone? ``explain=False`` turns the explainer off. Native code writes
# its complaints straight to the process's standard error, so we give each rank a log file, as a
# cluster would.

import re
import tempfile
from pathlib import Path

from everyrank import RankError


def unaided(program: Callable[..., Any], *args: Any, world_size: int = 2) -> Any:
    """Return the ranks' results or, if one of them dies, their logs."""

    def logged(folder: str) -> Any:
        with open(Path(folder, f"{dist.get_rank()}.log"), "w") as log:
            os.dup2(log.fileno(), 2)
        return program(*args)

    with tempfile.TemporaryDirectory() as folder:
        try:
            return launch(logged, folder, world_size=world_size, device="cpu", explain=False)
        except RankError as error:
            if error.raised:  # Only an abort is expected here, and that is no Python exception.
                raise
            return "".join(path.read_text(errors="replace") for path in Path(folder).glob("*.log"))


def add_tables() -> torch.Tensor:
    table = torch.tensor([[1, 2, 3], [4, 5, 6]])
    if dist.get_rank() == 1:
        table = table.T.contiguous()
    dist.all_reduce(table)
    return table


logs = unaided(count_labels)
assert isinstance(logs, str), f"no rank died, and the counts are {logs}"
print("4 elements against 8: a process aborts")

table = unaided(add_tables)[0]
assert table.tolist() == [[2, 6, 5], [9, 8, 12]]
print("2 x 3 against 3 x 2: no error, and the sum is", table.tolist())
assert says(explanation(add_tables), "int64[2, 3]", "int64[3, 2]")

# %%
# Print ``logs`` for Gloo's last words. On Linux they are ``op.preamble.length <= op.nbytes``, and
# its code for macOS and Windows has ``op.nread == op.preamble.nbytes``. The abort is the lucky
# case. A backend moves bytes and never compares shapes, so with equally many bytes it adds
# unrelated elements and carries on. Some sizes hang instead.
#
# A slow rank is not a hang
# -------------------------
# From outside, a rank that is saving a checkpoint looks like one that will never come. The
# explainer speaks only when no rank can move, so it leaves a busy or sleeping rank alone.

import time


def slow_loader(seconds: float) -> float:
    if dist.get_rank() == 1:
        time.sleep(seconds)
    total = torch.ones(1, device=current_device())
    dist.all_reduce(total)
    return total.item()


assert launch(slow_loader, 2) == [2.0, 2.0]

text = explanation(slow_loader, 3600, timeout=3)
assert says(text, "did not finish within its timeout")
print(text)

# %%
# Only you know how long is too long, so ``launch`` takes a ``timeout`` for the whole job. Look at
# the rank that is *not* in a collective.
#
# The same search without this course
# -----------------------------------
# PyTorch itself explains no hang. Four tools each answer a part of the question. We run them all
# with the explainer off.
#
# Do the calls match? ``TORCH_DISTRIBUTED_DEBUG``
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# Start a job with ``TORCH_DISTRIBUTED_DEBUG=DETAIL``, and before each collective the ranks compare
# its kind, shapes and dtypes. ``set_debug_level`` does the same from Python, for groups made after
# it. Here are the two tables that were silently added.


def add_tables_checked() -> str:
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group: Any = dist.new_group()
    try:
        dist.all_reduce(torch.ones((2, 3) if dist.get_rank() == 0 else (3, 2)), group=group)
    except RuntimeError as error:
        return str(error)
    finally:
        dist.barrier()  # Keep this rank alive until the other has its error too.
    return "no error"


for rank, message in enumerate(unaided(add_tables_checked)):
    assert message.startswith("Detected mismatch between collectives on ranks")
    assert f"Rank {rank} is running collective" in message
    print(message[: message.index(", TensorDtypes")], "...")

# %%
# The message goes on to describe the other rank's call, but can get it wrong when the two calls'
# tensors differ in their number of dimensions, so read each rank's own. The comparison is extra
# communication before every collective: use it to reproduce a fault, not in production.
#
# Who is missing? ``monitored_barrier``
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# In this barrier every rank reports to rank 0, which names those that don't. Put a few through your
# step to narrow down where a rank gets lost. It needs the CPU's backend, Gloo, so a job on
# accelerators makes a second group for it.

from datetime import timedelta


def roll_call() -> str:
    group: Any = dist.new_group(backend=dist.get_default_backend_for_device("cpu"))
    dist.barrier()
    message = "no error"
    if dist.get_rank() != 2:
        try:
            dist.monitored_barrier(group, timeout=timedelta(seconds=1), wait_all_ranks=True)
        except RuntimeError as error:
            message = str(error)
    dist.barrier()
    return message


message = unaided(roll_call, world_size=3)[0]
assert "Ranks 2 failed to pass monitoredBarrier" in message
print(message)

# %%
# What came before? Flight Recorder
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# PyTorch keeps a record of each rank's latest collectives, with their numbers, shapes and Python
# stacks. It is cheap enough to leave on, so it can catch a hang that you can't reproduce.
# ``TORCH_FR_BUFFER_SIZE`` sets how many it keeps, by default 2,000. Here one rank of three has a
# batch too few, and each reads its record after the timeout. The function that returns it is
# private, and may change.

import pickle
from contextlib import suppress


def recorded_run() -> bytes:
    dist.barrier()
    group: Any = dist.new_group(timeout=timedelta(seconds=2), group_desc="training")
    with suppress(RuntimeError):  # The timeout, which names no culprit.
        for _ in range(4 if dist.get_rank() == 1 else 5):
            dist.all_reduce(torch.ones(3), group=group)
    dist.barrier()
    c10d: Any = torch._C._distributed_c10d
    return bytes(c10d._dump_fr_trace())


traces = unaided(recorded_run, world_size=3)
records = [
    [entry for entry in pickle.loads(trace)["entries"] if entry["process_group"][1] == "training"]
    for trace in traces
]
for rank, entries in enumerate(records):
    last = entries[-1]
    caller = next(f["name"] for f in last["frames"] if "c10d" not in Path(f["filename"]).name)
    print(
        f"rank {rank}: last call is number {last['collective_seq_id']}, "
        f"{last['profiling_name']} of {last['input_sizes']}, in {caller}"
    )
assert [entries[-1]["collective_seq_id"] for entries in records] == [5, 4, 5]

fig, ax = figures.subplots(figsize=(6.4, 2.4))
for rank, entries in enumerate(records):
    numbers = [entry["collective_seq_id"] for entry in entries]
    ax.plot(numbers, [rank] * len(numbers), "o-", markersize=12, color=figures.rank_color(rank))
unmatched = max(len(entries) for entries in records)
ax.axvspan(unmatched - 0.3, unmatched + 0.3, color="grey", alpha=0.2)
ax.set_yticks(range(3), [f"rank {rank}" for rank in range(3)])
ax.set(xlabel="collectives started, by number", xticks=range(1, unmatched + 1), ylim=(2.5, -0.5))
ax.set_title("The rank with the shortest record is the one to look at")
figures.show(
    fig,
    alt="One row of dots per rank, a dot for each all-reduce that it started. Ranks 0 and 2 have "
    "five. Rank 1 has four, and leaves a gap in the last column.",
)

# %%
# On NCCL, ``TORCH_NCCL_DUMP_ON_TIMEOUT=1`` has each rank write its record to a file when a
# collective times out, and ``TORCH_FR_DUMP_TEMP_FILE`` is the start of those files' paths.
# PyTorch's ``torchfrtrace`` command compares a folder of them. On Gloo the record leaves out
# ``send`` and ``recv``.
#
# Where is that rank now? py-spy
# ~~~~~~~~~~~~~~~~~~~~~~~~~~~~~~
# The last two tools name a rank, but not what it is doing instead.
# `py-spy <https://github.com/benfred/py-spy>`_ prints the stack of a running Python process, with
# no preparation: ``py-spy dump --pid 12345``. Install it with ``python -m pip install py-spy``, or
# the cell does without it. It needs permission to trace the process, which containers and clusters
# often withhold. Python's own ``faulthandler`` needs none, but must be set up before the hang.
# Below, rank 1 waits for a file, and rank 0 plays you at a second terminal.

import faulthandler
import shutil
import subprocess
import sysconfig

py_spy = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


def read_shard(path: Path) -> None:
    while not os.path.exists(path):
        time.sleep(0.05)


def stuck_job(folder: str) -> dict[str, str]:
    shard, stacks = Path(folder, "shard"), Path(folder, f"{dist.get_rank()}.stacks")
    pids: list[Any] = [None, None]
    dumps: dict[str, str] = {}
    with stacks.open("w") as file:
        dist.all_gather_object(pids, os.getpid())
        if dist.get_rank() == 1:
            faulthandler.dump_traceback_later(0.3, repeat=True, file=file)
            read_shard(shard)
            faulthandler.cancel_dump_traceback_later()
            return dumps
    while not re.search("read_shard.*stuck_job", dumps.get("faulthandler", ""), re.DOTALL):
        time.sleep(0.1)
        dumps["faulthandler"] = Path(folder, "1.stacks").read_text()
    if py_spy:
        spy = subprocess.run([py_spy, "dump", "--pid", str(pids[1])], capture_output=True)
        if spy.returncode == 0:
            dumps["py-spy"] = spy.stdout.decode(errors="replace")
    shard.touch()
    return dumps


with tempfile.TemporaryDirectory() as folder:
    dumps = unaided(stuck_job, folder)[0]

for dump in dumps.values():  # Both list the innermost call first. We keep our own functions.
    inner, outer = re.findall(r"read_shard|stuck_job", dump)[:2]
    assert (inner, outer) == ("read_shard", "stuck_job")
print(f"rank 1 is in {inner}, called by {outer}")

# %%
# Print ``dumps`` to see the whole stacks, and whether py-spy ran. On a real job, dump every rank
# and look for the stack that differs. With NCCL the waiting ranks are often not at the collective:
# Python only queues it, and blocks later, at a line such as ``loss.item()``.
#
# Your own script
# ---------------
# The explainer needs no ``launch``, and no change to a script. Put ``-m everyrank watch`` before
# the script's name:
#
# .. code-block:: bash
#
#    torchrun --nproc-per-node 8 -m everyrank watch train.py --lr 3e-4
#
# Here is a script written for ``torchrun``. Find its bug before you run the next cell.

from everyrank import examples

examples.show("best_so_far.py")

# %%
# With ``--nproc``, :doc:`watch </watch>` starts the ranks itself. It prints the explanation and
# ends the job with status 1. ``--out`` keeps the records, from which ``explain`` tells it again.

with tempfile.TemporaryDirectory() as folder:
    examples.run("everyrank watch --nproc 2 --out run examples/best_so_far.py", folder, status=1)
    text = examples.run("everyrank explain run", folder)
assert says(text, "`if loss.item() < best`")
print(text)

# %%
# Each rank compares its *own* loss, so sooner or later they disagree. Reduce the loss first.
#
# If the job that hung wasn't watched, it may have left Flight Recorder's files. ``explain`` reads
# those too, and follows the waits to the rank that waits for nobody. These are the three from
# above.

with tempfile.TemporaryDirectory() as folder:
    for rank, trace in enumerate(traces):
        Path(folder, f"rank_{rank}").write_bytes(trace)
    text = examples.run("everyrank explain .", folder)
assert says(text, "At fault, of 3 ranks: rank 1.")
print(*text.split("\n\n")[:2], sep="\n")

# %%
# Takeaways
# ---------
# - A group pairs calls by their order alone. A branch around a collective must go the same way on
#   every rank, so reduce the value that decides it.
# - DDP's forward and backward passes, a full state dict and ``new_group`` involve every rank.
# - Nothing compares shapes unless you ask. A mismatch can abort, hang, or give a wrong sum.
# - The ranks that report a timeout are the ones that waited. Find the one that didn't arrive, and
#   read its stack. ``everyrank watch`` does both.
#
# Next, :lesson:`silent_bugs` covers the mistakes that don't even hang.
#
# Exercise
# --------
# After an evaluation, each rank holds a different number of predictions. Collect them on every
# rank, with tensor collectives only. ``all_gather`` needs the same shape from everyone.

from everyrank import check


def gather_uneven(values: torch.Tensor) -> torch.Tensor:
    """Join the ranks' one-dimensional tensors, in rank order."""
    raise NotImplementedError


# %%
# In the check, three ranks hold two values, none, and three.


def test_gather_uneven() -> None:
    everything = torch.tensor([5.0, 0.0, 7.0, 8.0, 0.0], device=current_device())
    joined = gather_uneven(everything.split([2, 0, 3])[dist.get_rank()].clone())
    assert joined.tolist() == everything.tolist(), f"{joined.tolist()} is not {everything.tolist()}"


check(test_gather_uneven, world_size=3)

# %%
# .. dropdown:: Solution
#
#    Exchange the lengths, pad to the longest, gather, and cut the padding off.
#
#    .. code-block:: python
#
#       def gather_uneven(values: torch.Tensor) -> torch.Tensor:
#           lengths = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=values.device)
#           lengths[dist.get_rank()] = len(values)
#           dist.all_reduce(lengths)
#           padded = nn.functional.pad(values, (0, int(lengths.max()) - len(values)))
#           pieces = [torch.empty_like(padded) for _ in lengths]
#           dist.all_gather(pieces, padded)
#           return torch.cat([piece[:n] for piece, n in zip(pieces, lengths.tolist())])
#
# .. dropdown:: A plausible wrong answer
#
#    Each rank makes room for pieces as long as its own, so the ranks' calls don't match.
#
#    .. code-block:: python
#
#       def gather_uneven(values: torch.Tensor) -> torch.Tensor:
#           pieces = [torch.empty_like(values) for _ in range(dist.get_world_size())]
#           dist.all_gather(pieces, values)
#           return torch.cat(pieces)
