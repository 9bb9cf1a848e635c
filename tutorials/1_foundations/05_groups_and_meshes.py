"""
Groups and meshes
=================

A large job seldom wants every rank in every collective. It splits a tensor among the devices of
one machine, and keeps a copy of it on each machine. How do you say who talks to whom, and keep
track of who holds what?

A ``DeviceMesh`` says the first, and a ``DTensor`` the second. With them you can name the collective
that any change of layout will cost. Read :lesson:`collectives` and :lesson:`ring_all_reduce` first.
"""

# %%

from everyrank import examples

examples.show("grid_of_ranks.py")

# %%
# The ranks contribute 1, 10, 100 and 1000 to each sum.

output = examples.show_run("torchrun --standalone --nproc-per-node 4 grid_of_ranks.py")
sums = [int(line.split()[-1]) for line in output.splitlines() if "the sum" in line]
assert sums[:4] == [1 + 10] * 2 + [100 + 1000] * 2 and sums[4:] == [1 + 100, 10 + 1000] * 2

# %%
# A grid of ranks
# ---------------
# Picture the four ranks as two machines with two devices each, a machine to a row:
#
# .. code-block:: text
#
#                local rank 0   local rank 1
#    machine 0      rank 0         rank 1
#    machine 1      rank 2         rank 3
#
# A ``DeviceMesh`` is that grid as an object, with a name for each dimension. For each row and each
# column it makes a *subgroup*, a process group of only some ranks. A collective that is given one
# as its ``group`` involves those ranks alone. So one line of the script ran two separate
# all-reduces, and neither waited for the other.
#
# ``mesh[name]`` is a smaller mesh, the line through this rank along that dimension.
# ``get_local_rank`` is the rank's place on that line, which need not be its local rank on the
# machine.
#
# Read a dimension's name as you read ``dim`` in ``torch.sum``. It is the coordinate that *varies*,
# so the group ``"machine"`` is not the ranks of my machine. It has one rank from each.
#
# Ranks fill a mesh row by row, and ``torchrun`` gives each machine consecutive ranks. So the last
# dimension stays inside a machine, where links are fastest. Put the heaviest traffic there.
#
# Subgroups by hand
# -----------------
# Without a mesh, ``dist.new_group`` makes a subgroup. Its members find each other by its name,
# which comes from a count of the calls. So every rank must create every group, in the same order,
# even those that it isn't in. Otherwise the job can hang, and the same goes for making a mesh. The
# opposite slip is quieter: to create them all, but use the wrong one.

import warnings

import torch
import torch.distributed as dist
from torch.testing import assert_close

from everyrank import current_device, figures, launch

script = examples.load("grid_of_ranks.py")


def sums_by_hand() -> tuple[int, int, list[str]]:
    groups = [dist.new_group(row) for row in ([0, 1], [2, 3])]
    with warnings.catch_warnings(record=True, action="always") as caught:
        in_my_row = script.sum_over(groups[dist.get_rank() // 2], current_device())
        in_last_row = script.sum_over(groups[-1], current_device())
    return in_my_row, in_last_row, [str(warning.message) for warning in caught]


right, wrong, messages = zip(*launch(sums_by_hand, world_size=4), strict=True)
assert right == (11, 11, 1100, 1100) and wrong == (1, 10, 1100, 1100)
print(f"each in its own row: {right}, all in the last row: {wrong}")
print("rank 0's warning:", *messages[0])

# %%
# On a rank outside its group, a collective warns and does nothing. Ranks 0 and 1 carry on with
# their own values, as if they were sums.
#
# A tensor that knows its layout
# ------------------------------
# A plain tensor doesn't know that it is half of something. A ``DTensor``, or distributed tensor,
# such as the script's ``blocks``, does. It holds this rank's *local tensor*, a mesh, and for each
# dimension of the mesh a *placement*, which says how the local tensors make up the whole:
#
# ``Replicate()``
#    Each rank has all of it.
#
# ``Shard(d)``
#    Each rank has one shard. The whole is their concatenation along dimension ``d`` of the tensor.
#
# ``Partial()``
#    Each rank has a tensor of the full shape. The whole is their sum, which nobody has computed.
#
# We start with a mesh of one dimension and two ranks, and lay out the same matrix in four ways.
# ``distribute_tensor`` deals out rank 0's tensor, ``from_local`` labels pieces that the ranks
# already have, and ``full_tensor`` puts the whole together on every rank.

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)

matrix = torch.arange(1.0, 17.0).view(4, 4)
placements = {
    "Replicate": Replicate(),
    "Shard(0)": Shard(0),
    "Shard(1)": Shard(1),
    "Partial": Partial(),
}
pieces = {  # What we expect ranks 0 and 1 to hold.
    "Replicate": (matrix, matrix),
    "Shard(0)": matrix.chunk(2, dim=0),
    "Shard(1)": matrix.chunk(2, dim=1),
    "Partial": (matrix - 1, torch.ones(4, 4)),
}


def make_line() -> DeviceMesh:
    return init_device_mesh(current_device().type, (dist.get_world_size(),))


def lay_out(mesh: DeviceMesh, name: str) -> DTensor:
    if name == "Partial":
        term = pieces[name][dist.get_rank()].to(current_device(), copy=True)
        return DTensor.from_local(term, mesh, [Partial()])
    return distribute_tensor(matrix.to(current_device()), mesh, [placements[name]])


def local_tensors() -> dict[str, torch.Tensor]:
    mesh = make_line()
    layouts = {name: lay_out(mesh, name) for name in placements}
    for name, x in layouts.items():
        assert x.shape == matrix.shape  # The whole tensor's shape, whatever this rank holds.
        assert_close(x.full_tensor().cpu(), matrix)
        assert_close(x.to_local().cpu(), pieces[name][dist.get_rank()])
    return {name: x.to_local() for name, x in layouts.items()}


held = launch(local_tensors, world_size=2)

# %%
# Each shard is drawn where it belongs in the whole.

fig, axes = figures.subplots(2, 4, figsize=(6.4, 3.6))
for rank, mine in enumerate(held):
    for ax, (name, local) in zip(axes[rank], mine.items(), strict=True):
        top, left = (rank * (4 - size) for size in local.shape)
        for i, j in torch.ones_like(local).nonzero().tolist():
            color = figures.rank_color(rank)
            ax.bar(left + j, 0.92, 0.92, top + i - 0.46, color=color, alpha=0.5)
            ax.text(left + j, top + i, f"{local[i, j]:g}", ha="center", va="center", size=9)
        ax.set(xlim=(-0.6, 3.6), ylim=(3.6, -0.6), xticks=[], yticks=[], aspect=1)
        ax.spines[:].set(visible=True, color="0.8")
        ax.set_title(name if rank == 0 else "", size=10)
    axes[rank, 0].set_ylabel(f"rank {rank}")
fig.suptitle("Four layouts of the same matrix")
figures.show(
    fig,
    alt="What two ranks hold of a four by four matrix. Replicate: both have all of it. Shard(0): "
    "two rows each. Shard(1): two columns each. Partial: two full matrices that add up to it.",
)

# %%
# What a change of layout costs
# -----------------------------
# ``redistribute`` returns the same whole in another layout, and calls whichever collective that
# takes. PyTorch's ``CommDebugMode`` counts the collectives called inside it. From the picture,
# predict the one for each change below. One change needs no communication at all.

import logging

from torch.distributed.tensor.debug import CommDebugMode

changes = [
    ("Replicate", "Shard(0)"),
    ("Shard(0)", "Replicate"),
    ("Partial", "Replicate"),
    ("Partial", "Shard(0)"),
    ("Shard(0)", "Shard(1)"),
]


def calls_in(mode: CommDebugMode) -> list[str]:
    return [call.__name__ for call, count in mode.get_comm_counts().items() for _ in range(count)]


def change_layouts() -> tuple[list[list[str]], str]:
    # On a CPU the last change logs a warning, which the text below explains.
    logging.getLogger("torch.distributed.tensor").setLevel(logging.ERROR)
    mesh, costs = make_line(), []
    for old, new in changes:
        x = lay_out(mesh, old)
        with CommDebugMode() as mode:
            y = x.redistribute(placements=[placements[new]])
        assert_close(y.to_local().cpu(), pieces[new][dist.get_rank()])
        costs.append(calls_in(mode))
    return costs, mesh.device_type


costs, device_type = launch(change_layouts, world_size=2)[0]
reshard = "all_gather_into_tensor" if device_type == "cpu" else "shard_dim_alltoall"
assert costs[:4] == [[], ["all_gather_into_tensor"], ["all_reduce"], ["reduce_scatter_tensor"]]
assert costs[4] == [reshard]
for (old, new), cost in zip(changes, costs, strict=True):
    print(f"{old:>9} to {new:<9}:", *cost or ["nothing"])

# %%
# The counter uses the older names of ``all_gather_single`` and ``reduce_scatter_single``.
#
# A rank that has everything can keep its slice and drop the rest. Shards are joined by an
# all-gather. A pending sum is settled by an all-reduce, or by a reduce-scatter if each rank wants
# only a slice. Each of these works on the whole matrix, of :math:`S = 64` bytes. As
# :lesson:`ring_all_reduce` counted, each of :math:`N` ranks sends :math:`S(N-1)/N` in an all-gather
# or a reduce-scatter, here 32 bytes, and twice that in an all-reduce.
#
# Going from rows to columns is by nature an all-to-all: each rank has one block for each other
# rank. DTensor uses that on accelerators. On the CPU it gathers everything and keeps a slice,
# which gives the same result with more traffic.
#
# Operators follow the layout
# ---------------------------
# You compute with DTensors as with tensors. Each operator runs on the local tensors and works out
# the placement of its result. This is where ``Partial`` comes from. Split the columns of ``left``
# and the rows of ``right``, and each rank can multiply its own two shards. The two products add up
# to ``left @ right``. Predict which of the three steps below communicates.

torch.manual_seed(0)
left, right = torch.randn(4, 6), torch.randn(6, 4)


def compute() -> dict[str, tuple[Placement, list[str]]]:
    mesh = make_line()
    columns = distribute_tensor(left.to(current_device()), mesh, [Shard(1)])
    rows = distribute_tensor(right.to(current_device()), mesh, [Shard(0)])
    with CommDebugMode() as in_product:
        product = columns @ rows
    with CommDebugMode() as in_doubling:
        doubled = product * 2
    with CommDebugMode() as in_relu:
        result = doubled.relu()
    assert_close(result.full_tensor().cpu(), (left @ right * 2).relu())
    return {
        "product": (product.placements[0], calls_in(in_product)),
        "times 2": (doubled.placements[0], calls_in(in_doubling)),
        "relu": (result.placements[0], calls_in(in_relu)),
    }


for step, (placement, names) in launch(compute, world_size=2)[0].items():
    assert len(names) == (step == "relu")
    assert placement.is_partial() == (step != "relu")
    print(f"{step:>7}: gives {placement!r}, with", *names or ["no collective"])

# %%
# Doubling each term doubles the sum, so the sum can stay pending. But the ``relu`` of a sum is not
# the sum of the ``relu`` of its terms, so DTensor had to communicate first. Nothing in
# ``doubled.relu()`` looks like a collective. Treat any operation on a DTensor as one that every
# rank of the mesh must run: ``x.full_tensor()`` under ``if rank == 0`` hangs.
#
# Two dimensions at once
# ----------------------
# Back on the grid of four, a DTensor has two placements: one for ``"machine"`` and one for
# ``"local"``. Mind the two kinds of dimension. A placement's position in the list is a dimension
# of the *mesh*, and the number in ``Shard`` is a dimension of the *tensor*. So the script's
# ``[Shard(0), Shard(1)]`` splits the rows between machines, and the columns within each.
#
# A change of one placement costs the same collective as before, in the groups of that dimension.
# Going to ``[Shard(0), Replicate()]`` is an all-gather between ranks 0 and 1, and another between 2
# and 3. On a cluster, it would never touch the network between machines.
#
# Much of large-scale training is a choice of placements. *Data parallelism*, in which every rank
# runs the whole model on its own share of the batch, keeps the weights ``Replicate`` and the batch
# ``Shard(0)``. That makes the gradients ``Partial``, and replicating those costs an all-reduce.
# Shard the weights too, and the cost becomes an all-gather to use them and a reduce-scatter for
# their gradients.
#
# In depth: shards of unequal size
# --------------------------------
# ``from_local`` doesn't communicate, so it has to assume that all shards are the size of this
# rank's. Five rows on two ranks are shards of three and two, so one rank takes the whole to have
# six rows, and the other four. No error says so until a later collective goes wrong. Whenever a
# dimension may not divide evenly, give the whole tensor's ``shape`` and ``stride``:
#
# .. code-block:: python
#
#    DTensor.from_local(shard, mesh, [Shard(0)], shape=(5, 2), stride=(2, 1))
#
# Next, :lesson:`ddp_basics` trains a model with data parallelism.
#
# Exercise
# --------
# A matrix of scores is laid out on the grid as ``[Shard(0), Shard(1)]``, and you need the softmax
# of each row. This is the exercise of :lesson:`collectives` with a new question: which ranks take
# part? Write it with plain tensors and the mesh's groups, without gathering the scores. Two
# all-reduces of one number per row are enough, and the first finds the maximum to subtract before
# ``exp``.

from everyrank import check


def sharded_softmax(block: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """This rank's block of scores.softmax(dim=1), given its block of scores."""
    raise NotImplementedError


# %%
# The check compares with one process, first on small scores and then on large ones. Its two
# machines have two ranks each, and then three.


def test_sharded_softmax() -> None:
    each = dist.get_world_size() // 2
    mesh = init_device_mesh(current_device().type, (2, each), mesh_dim_names=("machine", "local"))
    machine, local = divmod(dist.get_rank(), each)
    numbers = torch.arange(1.0, 25.0).view(4, 6)

    def my_block(whole: torch.Tensor) -> torch.Tensor:
        return whole.chunk(2)[machine].chunk(each, dim=1)[local].to(current_device(), copy=True)

    for scores, hint in [
        (numbers.sin(), "are whole rows summed, and nothing else?"),
        (numbers * 100, "it fails only on large scores"),
    ]:
        got, wanted = sharded_softmax(my_block(scores), mesh), my_block(scores.softmax(dim=1))
        assert got.shape == wanted.shape, f"the shape is {got.shape}, not {wanted.shape}"
        assert torch.allclose(got, wanted, atol=1e-6), f"the block is not one process's: {hint}"


check(test_sharded_softmax, world_size=(4, 6))

# %%
# .. dropdown:: Solution
#
#    The columns are split along the mesh's second dimension, so a row's pieces are in the group
#    ``"local"``.
#
#    .. code-block:: python
#
#       def sharded_softmax(block: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
#           group = mesh.get_group("local")
#           largest = block.amax(dim=1, keepdim=True)
#           dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
#           weights = (block - largest).exp()
#           total = weights.sum(dim=1, keepdim=True)
#           dist.all_reduce(total, group=group)
#           return weights / total
#
# .. dropdown:: A plausible wrong answer
#
#    A row does live on one machine, but the group ``"machine"`` runs *across* machines. The shapes
#    all fit, and pieces of different rows are added together.
#
#    .. code-block:: python
#
#       def sharded_softmax(block: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
#           group = mesh.get_group("machine")
#           largest = block.amax(dim=1, keepdim=True)
#           dist.all_reduce(largest, dist.ReduceOp.MAX, group=group)
#           weights = (block - largest).exp()
#           total = weights.sum(dim=1, keepdim=True)
#           dist.all_reduce(total, group=group)
#           return weights / total
