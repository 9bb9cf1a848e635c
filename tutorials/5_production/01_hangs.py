"""
Hangs
=====

The job has printed nothing for ten minutes, and there is no error. What is it waiting for, and how
do you find the line?

You will find a stuck rank with PyTorch's own instruments, which you have on any cluster, and then
meet the usual causes. Read :lesson:`ddp_basics` first. If a job of yours hangs right now, go to
`Your own script`_, or look its error up in :doc:`/troubleshooting`.
"""

# %%
# A job that gets stuck
# ---------------------
# A rank can't tell a partner that is late from one that will never come. It waits until the group's
# timeout: 30 minutes on Gloo, 10 on NCCL. In this script's fifth step, the last rank waits for its
# disk. When a step takes too long, a watchdog on each rank writes down what that rank knows.

import tempfile

from everyrank import examples

examples.show("stuck_rank.py")

# %%
# This lesson fails on purpose, so it is for one machine, and runs its broken programs on the CPU.

evidence = tempfile.TemporaryDirectory()
output = examples.show_run("torchrun --standalone --nproc-per-node 3 stuck_rank.py", evidence.name)

# %%
# Our disk answers in the end. Had it not, the log would stop after step 4, and rank 0's timeout
# would point at an all-reduce that has nothing wrong with it. **The ranks that report a hang are
# the ones that waited. Look for the one that didn't.**
#
# Which rank? Flight Recorder
# ---------------------------
# PyTorch keeps a record of each rank's latest collectives, with their numbers, shapes and Python
# stacks. It is cheap enough to leave on, so it can catch a hang that you can't reproduce. The
# watchdog saved those records in ``dumps``. Here is the end of each.

import pickle
from pathlib import Path

started = {}
for rank in range(3):
    last = pickle.loads(Path(evidence.name, f"dumps/rank_{rank}").read_bytes())["entries"][-1]
    started[f"rank {rank}"] = number = last["collective_seq_id"]
    print(f"rank {rank}: call {number}, {last['profiling_name']} of {last['input_sizes']}")
assert list(started.values()) == [5, 5, 4]

# %%

from everyrank import figures

figures.show_bars(
    started,
    xlabel="collectives started",
    title="The rank with the shortest record is the one to look at",
    alt="A bar for each rank. Ranks 0 and 1 have started five all-reduces, and rank 2 only four.",
)

# %%
# PyTorch's analyser makes that comparison for you, and names the rank. Its command is
# ``torchfrtrace dumps``, which runs the module below. We leave out the stack that ends its report.

import re

analyser = "python -m torch.distributed.flight_recorder.fr_trace dumps 2>&1"
report = examples.run(analyser, evidence.name)
print(re.search(r"(?s)Not all ranks.*?expected ranks: .*?}", report)[0])
assert "missing ranks: {2}" in report

# %%
# It also reports calls that differ in their kind, sizes or dtypes. On NCCL you need no watchdog of
# your own. With these settings, each rank writes its record when a collective times out:
#
# .. code-block:: bash
#
#    mkdir -p dumps
#    export TORCH_NCCL_DUMP_ON_TIMEOUT=1
#    export TORCH_FR_DUMP_TEMP_FILE=dumps/rank_    # the start of each file's path
#    export TORCH_FR_BUFFER_SIZE=2000              # how many calls to keep; this is the default
#
# On Gloo the record leaves out ``send`` and ``recv``. It also lists its group without a name, on
# which the analyser of PyTorch 2.14 stops with a ``KeyError``, so our script fills that in.
#
# What is that rank doing? Its stack
# ----------------------------------
# The record names a rank, but not what it does instead of communicating. For that, the watchdog
# had Python's ``faulthandler`` write each rank's stack. Look for the one that differs.

places = []
for rank in range(3):
    stack = Path(evidence.name, f"stacks/rank_{rank}").read_text()
    places.append(re.findall(r"in (read_shard|all_reduce)\b", stack)[-1])
    print(f"rank {rank} is in {places[-1]}")
assert places == ["all_reduce", "all_reduce", "read_shard"]

# %%
# With NCCL the waiting ranks are often not at the collective: Python only queues it, and blocks
# later, at a line such as ``loss.item()``.
#
# ``faulthandler`` must be set up before the hang. `py-spy <https://github.com/benfred/py-spy>`_
# needs no preparation: ``python -m pip install py-spy``, then ``py-spy dump --pid 12345``. But it
# needs permission to trace the process, which containers and clusters often withhold.
#
# ``torch.distributed.debug`` is the public way to get both kinds of evidence from a job that is
# still running. It is experimental, and needs ``jinja2``, ``aiohttp`` and ``tabulate``. Call it on
# every rank, after ``init_process_group``:
#
# .. code-block:: python
#
#    from torch.distributed.debug import start_debug_server
#
#    start_debug_server(port=25999)
#
# Rank 0 then serves web pages on that port. ``/stacks`` has every rank's stack, and
# ``/fr_trace_json`` and ``/fr_trace_nccl_json`` have the records of Gloo and of NCCL.
#
# .. warning::
#
#    The debug server listens on every network interface, on every rank, and asks for no password.
#    Use it only on a network that you trust. For that reason this lesson doesn't start it.
#
# One rule
# --------
# That rank was only slow. In most hangs it will never come, because the program has broken a rule.
# Collectives carry no names: a process group pairs its ranks' first calls with each other, then
# their second calls, and so on. So **every rank of a group must make the same calls, in the same
# order, on tensors that fit**.
#
# By default nothing checks that. A backend moves bytes and never compares shapes, so it adds a
# 2 x 3 tensor to a 3 x 2 one and carries on. Start a job with ``TORCH_DISTRIBUTED_DEBUG=DETAIL``,
# and before each collective the ranks compare its kind, shapes and dtypes. ``set_debug_level`` does
# the same from Python, for groups made after it. (``launch`` would object first, so we turn its
# checks off with ``explain=False``.)

import torch
import torch.distributed as dist

from everyrank import current_device, launch


def add_tables() -> str:
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    checked = dist.new_group()
    dist.set_debug_level(dist.DebugLevel.OFF)
    table = torch.ones((2, 3) if dist.get_rank() == 0 else (3, 2))
    dist.all_reduce(table)  # The default group raises no error.
    try:
        dist.all_reduce(table, group=checked)
    except RuntimeError as error:
        return str(error)
    finally:
        dist.barrier()  # Keep this rank alive until the other has its error too.
    return "no error"


for message in launch(add_tables, device="cpu", explain=False):
    assert message.startswith("Detected mismatch between collectives on ranks")
    print(message[: message.index(", TensorDtypes")], "...")

# %%
# The message goes on to describe the other rank's call, but can get it wrong when the two calls'
# tensors differ in their number of dimensions, so read each rank's own. The comparison is extra
# communication before every collective: use it to reproduce a fault, not in production.
#
# Your own script
# ---------------
# Each of those instruments answers a part of the question. The course's
# :doc:`explainer </explainer>` sees all ranks at once and puts the parts together, with no change
# to your script. In this one only rank 0 logs, so it seems thrifty to let only rank 0 sum the loss.
# Predict what its all-reduce will be paired with.

examples.show("hang.py")

# %%
# :doc:`everyrank watch </watch>` starts the ranks, prints the explanation, and ends the job.

output = examples.show_run("EVERYRANK_DEVICE=cpu everyrank watch --nproc 2 hang.py 2>&1", status=1)
assert "rank 0: all_reduce" in output and "rank 1: barrier" in output

# %%
# It is paired with rank 1's barrier, because that is rank 1's first call. The explanation has three
# parts, and they are the questions to ask of any hang: where is each rank, at which call do they
# first disagree, and what made them differ? Under ``torchrun``, put ``-m everyrank watch`` before
# the script's name.
#
# A branch need not mention the rank. Find this script's bug before you run the next cell.

examples.show("best_so_far.py")

# %%
# ``--out`` keeps the records, from which ``everyrank explain`` tells the story afterwards.

examples.run("everyrank watch --nproc 2 --out run best_so_far.py", evidence.name, status=1)
print(examples.run("everyrank explain run", evidence.name), end="")

# %%
# Each rank compares its *own* loss, so sooner or later they disagree. Any decision made from a
# rank's own data can split them: early stopping, skipping a bad batch, a ``try`` that swallows an
# error. Decide from a value that is the same on every rank: here, all-reduce the loss first.
#
# Collectives that you didn't write
# ---------------------------------
# The hardest hangs have no ``dist`` call in sight.
#
# - **DDP all-reduces in every backward pass**, so a rank with one more batch than the others waits
#   in it alone. Give every rank equally many, as ``DistributedSampler`` does, or use ``Join``
#   (:lesson:`data_and_evaluation`). That covers DDP's collectives, not any that you add.
# - **DDP's forward pass broadcasts the model's buffers**, such as BatchNorm's statistics. So
#   validating on rank 0 alone works until someone adds a BatchNorm layer. Validate ``ddp.module``.
# - **A sharded model's full state dict is gathered from all ranks** (:lesson:`fsdp`). DDP's habit
#   of saving under ``if rank == 0`` then asks for shards that nobody sends.
#
# Here is the last of those, and its repair. ``launch`` has the same explainer, and raises
# :exc:`~everyrank.DeadlockError`. We print only its last paragraph, the cause.

from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from everyrank import DeadlockError


def full_weights(fixed: bool = False) -> dict | None:
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    fully_shard(model, mesh=init_device_mesh(current_device().type, (dist.get_world_size(),)))
    if fixed or dist.get_rank() == 0:
        return get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return None


try:
    launch(full_weights, device="cpu")
except DeadlockError as error:
    print(str(error).split("\n\n")[-1])
else:
    raise AssertionError("rank 0 should not get the weights alone")

torch.manual_seed(0)
assert_close(launch(full_weights, True)[0], dict(nn.Linear(4, 4).state_dict()))

# %%
# Other ways to break the rule
# ----------------------------
# - Two ranks both call ``recv`` first, and wait for each other. ``send`` may block until it is
#   received, so having both send first is no cure. ``batch_isend_irecv`` starts both transfers
#   before you wait for either.
# - Ranks loop over a ``set`` of metric names, which each interpreter orders in its own way
#   (:lesson:`silent_bugs`). Sort the names.
# - One rank calls ``gather_object`` and another ``all_gather_object``. All must call the same one,
#   with different arguments. They disagree only in their second collective, because both functions
#   begin with an all-gather of sizes (:lesson:`object_collectives`).
# - A rank skips ``new_group`` for a group that it isn't in. Ranks name each group by counting their
#   calls, so it then looks for its partners under the wrong name. Every rank makes every group.
# - A shape depends on the data, as that of ``labels.bincount()`` does without ``minlength``. Some
#   sizes hang, and with others Gloo aborts the process. Its last words on Linux are
#   ``op.preamble.length <= op.nbytes``, and its code for macOS and Windows has
#   ``op.nread == op.preamble.nbytes``.
#
# Next, :lesson:`silent_bugs` covers the mistakes that don't even hang.
#
# In depth: a roll call
# ---------------------
# Only you know how long is too long, so the explainer leaves a slow rank alone, until a ``timeout``
# that you give ``launch``. In ``monitored_barrier`` every rank reports to rank 0, which names those
# that don't in time. Put a few through your step to narrow down where a rank gets lost, as the
# first script does when asked for a roll call. It needs Gloo, so a job on accelerators makes a
# second group for it, with ``dist.new_group(backend="gloo")``.

import sys

if sys.platform == "win32":
    print("On Windows torchrun can't stop the ranks that are left waiting, so run this under WSL.")
else:
    roll_call = "torchrun --standalone --nproc-per-node 3 stuck_rank.py --roll-call 2>&1"
    log = examples.run(roll_call, status=1)
    print(re.search(r"Ranks 2 failed to pass monitoredBarrier in \d+ ms", log)[0])
evidence.cleanup()

# %%
# In a job with several groups, the rank that one group misses may itself be waiting in another.
# :doc:`everyrank explain </explainer>` reads Flight Recorder's files too, and follows the waits to
# the rank that waits for nobody.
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
# In the check, three ranks and then two share five values in several ways, and one may hold none.


def test_gather_uneven() -> None:
    splits = {3: [[2, 0, 3], [3, 1, 1]], 2: [[1, 4], [5, 0]]}[dist.get_world_size()]
    for values, lengths in zip([[5.5, 0.0, -1.0, 8.0, 0.0], [7, 0, 9, 1, 3]], splits, strict=True):
        whole = torch.tensor(values, device=current_device())
        joined = gather_uneven(whole.split(lengths)[dist.get_rank()].clone())
        assert joined.tolist() == values, f"{joined.tolist()} is not {values}"
        assert joined.dtype == whole.dtype, f"{whole.dtype} came back as {joined.dtype}"


check(test_gather_uneven, world_size=(3, 2))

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
