"""
Sharded checkpoints
===================

No rank has the whole model, so who saves it? And can a run that stopped on four devices go on
with two, or with another kind of parallelism?

You will save a sharded model and its optimizer with PyTorch's Distributed Checkpoint, and resume it
in three other *layouts*, or ways of dividing it among ranks, each with the losses of an unbroken
run. Then you will save while training goes on, and export one ordinary file. Read :lesson:`fsdp`
and :lesson:`tensor_parallel` first.
"""

# %%
# The run to reproduce
# --------------------
# One process trains our transformer without a break. The other runs will stop halfway. ``fit``
# gives each rank its part of the batch, or with ``split=False`` the whole.

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Adam, Optimizer
from torch.testing import assert_close

from everyrank import current_device, figures, launch, record, span, tiny

N, STOP, STEPS = 4, 3, 6
inputs, targets = tiny.text_batches(STEPS, batch_size=8, length=16)


def make_model(seed: int = 0) -> tiny.Transformer:
    torch.manual_seed(seed)
    return tiny.Transformer(width=128, depth=2, length=16)


def make_optimizer(model: nn.Module) -> Optimizer:
    # With the default eps, Adam magnifies rounding errors. And foreach can't mix DTensors with
    # plain tensors, as one of our layouts does.
    return Adam(model.parameters(), lr=3e-3, eps=1e-5, foreach=False)


def fit(model: nn.Module, optimizer: Optimizer, steps: range, split: bool = True) -> Tensor:
    losses, device = [], next(model.parameters()).device
    for step in steps:
        x, y = inputs[step].to(device), targets[step].to(device)
        if split:
            x, y = (t.chunk(dist.get_world_size())[dist.get_rank()] for t in (x, y))
        loss = tiny.loss(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    history = torch.stack(losses)
    if split:
        dist.all_reduce(history, dist.ReduceOp.AVG)
    return history


reference = make_model()
unbroken = fit(reference, make_optimizer(reference), range(STEPS), split=False)
W = sum(p.nbytes for p in reference.parameters())
print(f"W = {W:,} bytes of weights, and twice that of Adam's averages")

# %%
# Saving
# ------
# Gathering everything on rank 0 needs the memory of the whole, and leaves one rank to do all the
# writing. With *Distributed Checkpoint*, DCP, each rank writes its own shards, and notes where in
# the whole tensor each starts, which a ``DTensor`` knows. Then any number of ranks can load: each
# reads the pieces that overlap the part it wants.
#
# ``get_state_dict`` returns the state of the model and the optimizer, still sharded, and files the
# optimizer's state by name, not by position. ``dcp.save`` is a collective: every rank calls it. We
# add the step, which here also says where in the data we are, and a version number for the format.

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)  # On several machines, this must be on a disk that they share.
saved = folder / f"step-{STOP}"


def everyone() -> DeviceMesh:
    return init_device_mesh(current_device().type, (dist.get_world_size(),))


def fsdp(model: nn.Module) -> nn.Module:
    mesh = everyone()
    for module in [*model.blocks.values(), model]:
        fully_shard(module, mesh=mesh)
    return model


def training_state(model: nn.Module, optimizer: Optimizer, step: int) -> dict:
    weights, averages = get_state_dict(model, optimizer)
    return {"version": 1, "model": weights, "optimizer": averages, "step": step}


def train_and_save() -> tuple[dict[str, int], dict]:
    model = fsdp(make_model())
    optimizer = make_optimizer(model)
    assert_close(fit(model, optimizer, range(STOP)).cpu(), unbroken[:STOP])
    with span("save"):
        dcp.save(training_state(model, optimizer, STOP), checkpoint_id=saved)
    sizes = {file.name: file.stat().st_size for file in sorted(saved.iterdir())}
    return sizes, dcp.FileSystemReader(saved).read_metadata().state_dict_metadata


with record() as timeline:
    sizes, index = launch(train_and_save, world_size=N)[0]
print("Files:", *sizes)
for chunk in index["model.blocks.0.mlp.down.weight"].chunks:
    print(f"  a piece of blocks.0.mlp.down.weight: {tuple(chunk.sizes)} at {tuple(chunk.offsets)}")

# %%
# A checkpoint is a folder. The weights take :math:`W` bytes, and with Adam's two averages
# :math:`3W`. So each of the :math:`N` ranks should have written :math:`3W/N` and some headers, and
# none of that should have crossed between ranks.

tensors = [item for item in index.values() if getattr(item, "size", ())]  # leaves out scalars
written = sum(c.sizes.numel() * t.properties.dtype.itemsize for t in tensors for c in t.chunks)
assert written == 3 * W
assert all(1 <= sizes[f"__{rank}_0.distcp"] / (3 * W / N) < 1.25 for rank in range(N))
assert sum(call.bytes for call in timeline.collectives(rank=0, during="save")) < W / 4
print(f"Each rank wrote {written // N:,} bytes of tensors.")

# %%
# With 8 billion ``float32`` weights on 64 ranks that is 1.5 GB each, and the shared disk's
# bandwidth sets the time. The ranks exchange only lists of who writes what. ``.metadata`` is the
# index of the pieces, and rank 0 writes it last, so a folder without it is a save that was cut
# short. Give every save a new folder, and delete an old one only after that: saving over your only
# checkpoint can leave you with none.
#
# .. warning::
#
#    The index is a pickle, and loading one can run code. Load only checkpoints that you trust.
#
# Resuming in another layout
# --------------------------
# ``dcp.load`` returns nothing. You build and shard the model as the new job wants it, and hand over
# its state as a template, which says what each rank needs and is filled in place. The model may
# come from the meta device by ``to_empty``, so that no rank ever has it whole.


def load(model: nn.Module, optimizer: Optimizer, path: Path) -> int:
    state = training_state(model, optimizer, step=0)
    dcp.load(state, checkpoint_id=path)
    if state["version"] != 1:
        raise ValueError(f"{path} has version {state['version']}, but this code reads version 1.")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return state["step"]


# %%
# We resume on two ranks in three ways: with FSDP, with DDP, and with
# :lesson:`tensor parallelism <tensor_parallel>` of the MLPs, in which all ranks see the whole
# batch. The new models start from another seed, so whatever they get right comes from the
# checkpoint.

from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def tensor_parallel(model: nn.Module) -> nn.Module:
    plan = {"blocks.*.mlp.up": ColwiseParallel(), "blocks.*.mlp.down": RowwiseParallel()}
    return parallelize_module(model, everyone(), plan)


def resume(layout: Callable, path: Path, load: Callable = load) -> tuple[Tensor, list[Tensor]]:
    model = layout(make_model(seed=1).to(current_device()))
    optimizer = make_optimizer(model)
    step = load(model, optimizer, path)
    losses = fit(model, optimizer, range(step, STEPS), split=layout is not tensor_parallel)
    weights = [p.detach() for p in model.parameters()]
    return losses, [w.full_tensor() if isinstance(w, DTensor) else w for w in weights]


def assert_unbroken(losses: Tensor, weights: list[Tensor]) -> None:
    assert_close(losses, unbroken[STOP:])
    assert_close(weights, list(reference.parameters()), rtol=0, atol=1e-4)


layouts = {"FSDP": fsdp, "DDP": DistributedDataParallel, "tensor parallel": tensor_parallel}
ranks = launch(lambda: {name: resume(layouts[name], saved) for name in layouts}, world_size=2)
for name in layouts:
    for results in ranks:
        assert_unbroken(*results[name])
    print(f"{name} on 2 ranks: the losses and final weights of the unbroken run")

# %%
# Here is who held one matrix when it was saved, and after two of the loads.


def owners(layout: Callable) -> Tensor:
    marked = torch.zeros_like(layout(make_model().to(current_device())).blocks["0"].mlp.down.weight)
    marked.to_local().fill_(dist.get_rank())
    return marked.full_tensor()


panels = {
    "saved: FSDP": launch(owners, fsdp, world_size=N)[0],
    "loaded: FSDP": launch(owners, fsdp, world_size=2)[0],
    "loaded: tensor parallel": launch(owners, tensor_parallel, world_size=2)[0],
}
fig, axes = figures.subplots(1, 3, figsize=(6.4, 2.4), sharex=True, sharey=True)
for ax, (title, held_by) in zip(axes, panels.items(), strict=True):
    for rank in held_by.unique().int().tolist():
        where = (held_by == rank).nonzero()
        (top, left), (bottom, right) = where[0].tolist(), (where[-1] + 1).tolist()
        ax.fill_between([left, right], top, bottom, fc=figures.rank_color(rank), ec="w", alpha=0.5)
        ax.text((left + right) / 2, (top + bottom) / 2, f"rank {rank}", ha="center", va="center")
    ax.set(xlim=(0, held_by.shape[1]), ylim=(len(held_by), 0), xlabel="column")
    ax.set_title(title, size=10)
axes[0].set_ylabel("row")
fig.suptitle("One checkpoint loads into any split of a matrix")
figures.show(
    fig,
    alt="One matrix three times: saved as four bands of rows, loaded by FSDP as two bands of rows, "
    "and loaded by tensor parallelism as two bands of columns.",
)

# %%
# Each tensor-parallel rank took half the columns from all four files. (``RowwiseParallel`` cuts the
# columns of ``weight``, because ``nn.Linear`` stores its matrix transposed.) What must stay the
# same is the tensors' names and whole shapes. And the losses match only because we kept the global
# batch: with half the ranks, each took twice the samples.
#
# A load that loads nothing
# -------------------------
# DCP fills what the template has, and ignores the rest of the checkpoint. A new Adam has no state
# until its first step, so its own ``state_dict()`` asks for none. ``get_state_dict`` creates that
# state first, provided that no parameter has a gradient yet. Predict what happens without it: will
# the first loss after resuming be wrong?


def load_as_on_one_device(model: nn.Module, optimizer: Optimizer, path: Path) -> int:
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 0}
    dcp.load(state, checkpoint_id=path)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    assert not optimizer.state
    return state["step"]


forgetful, _ = launch(resume, fsdp, saved, load_as_on_one_device, world_size=2)[0]
gaps = forgetful - unbroken[STOP:]
assert_close(forgetful[0], unbroken[STOP])
assert gaps[1:].abs().max() > 1e-3

# %%

later = range(STOP + 1, STEPS + 1)
figures.show_curves(
    {
        "with Adam's state": (later, ranks[0]["FSDP"][0] - unbroken[STOP:]),
        "without": (later, gaps),
    },
    xlabel="step",
    xticks=later,
    ylabel="loss minus the unbroken run's (nats)",
    title="Lost optimizer state shows only from the second step on",
    alt="Difference from the unbroken run's loss, after resuming. With Adam's state it stays at "
    "zero. Without, it is zero at the first step and then departs.",
)

# %%
# There is no error, and the first loss is right, since it depends on the weights alone. So test a
# resume over at least two steps. A learning-rate scheduler, a loss scaler, the position in the data
# and the random number generators are state too, and belong in the same dictionary.
#
# Saving while training
# ---------------------
# ``async_save`` copies the state to CPU memory, returns, and writes the copy from another thread.
# That thread makes collectives of its own. On the group that training uses, they could fall in a
# different order on each rank, so give it its own group, with a backend for the CPU. A new group
# inherits the ``device_id`` of the first and needs a backend for that device too, so we name one
# for each, as in ``"cpu:gloo,cuda:nccl"``.


def save_in_background(path: Path) -> Tensor:
    kinds = sorted({"cpu", current_device().type})
    backends = ",".join(f"{kind}:{dist.get_default_backend_for_device(kind)}" for kind in kinds)
    group = dist.new_group(backend=backends)
    model = fsdp(make_model())
    optimizer = make_optimizer(model)
    fit(model, optimizer, range(STOP))
    state = training_state(model, optimizer, STOP)
    saving = dcp.async_save(state, checkpoint_id=path, process_group=group)
    losses = fit(model, optimizer, range(STOP, STEPS))
    saving.result()
    return losses


assert_close(launch(save_in_background, folder / "async", world_size=2)[0], unbroken[STOP:])
assert_unbroken(*launch(resume, fsdp, folder / "async", world_size=2)[0])
print("Training went on, and the checkpoint has the state from the moment of the call.")

# %%
# The copy costs :math:`3W/N` of CPU memory for each rank. Call ``result()`` before the next save
# and before you exit. It waits for the write, and only there does a failed write raise its error.
#
# Exporting one file
# ------------------
# Whoever uses the model wants one file that needs no ranks. ``dcp_to_torch_save`` converts a folder
# in one process, with memory for all of it, optimizer included. A running job can instead gather
# just the weights: with ``full_state_dict`` and ``cpu_offload``, rank 0 gets them whole, in CPU
# memory, and the others get nothing. (If every rank has the whole model, you need none of this:
# ``torch.save`` on rank 0 is enough.)

from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

WHOLE = StateDictOptions(full_state_dict=True, cpu_offload=True)


def export() -> int:
    model = fsdp(make_model(seed=1))
    load(model, make_optimizer(model), saved)
    weights = get_model_state_dict(model, options=WHOLE)  # on every rank
    if dist.get_rank() == 0:
        torch.save(weights, folder / "weights.pt")
        dcp_to_torch_save(saved, folder / "everything.pt")  # The other way.
        assert_close(torch.load(folder / "everything.pt")["model"], weights, rtol=0, atol=0)

        plain = make_model(seed=1)
        plain.load_state_dict(torch.load(folder / "weights.pt"))
        assert_close(tiny.loss(plain(inputs[STOP]), targets[STOP]), unbroken[STOP])
    return len(weights)


assert launch(export, world_size=2) == [len(reference.state_dict()), 0]
print("Both files have the same weights, and a plain model gets the next loss from them.")
scratch.cleanup()

# %%
# Since only rank 0 gets the weights, it is tempting to move ``get_model_state_dict`` under the
# ``if``. But it all-gathers, and the other ranks would never join in: :lesson:`hangs` shows that.
#
# It also returns the plain model's keys, whatever the wrappers. DDP holds your model as ``module``,
# and ``torch.compile(model)`` holds it as ``_orig_mod``, so ``state_dict()`` has those in its keys.


def keys() -> tuple[list[str], list[str]]:
    model = make_model().to(current_device())
    model.blocks["0"] = torch.compile(model.blocks["0"], backend="aot_eager")
    model.blocks["1"].compile(backend="aot_eager")  # In place, with no wrapper.
    wrapped = torch.compile(DistributedDataParallel(model), backend="aot_eager")
    return list(wrapped.state_dict()), list(get_model_state_dict(wrapped))


raw, clean = launch(keys)[0]
assert sorted(clean) == sorted(reference.state_dict()) and not set(raw) & set(clean)
renamed = [key.replace("_orig_mod.", "").removeprefix("module.") for key in raw]
assert renamed == list(reference.state_dict())
print(*(key for key in raw if "mlp.up" in key), sep="\n")

# %%
# A plain model refuses those with ``Missing key(s) in state_dict``, or with ``strict=False`` leaves
# its weights as they were. ``_orig_mod.`` can be in the middle of a key, where stripping a prefix
# won't find it. To rescue such a file, rename its keys as we did.
#
# Next, :lesson:`putting_it_together` combines three kinds of parallelism, and shows the one option
# that a pipeline's checkpoint needs.
#
# Exercise
# --------
# Each rank has its own random number generator, for dropout or augmentation. Save and restore it
# with DCP, for the same number of ranks. ``generator.get_state()`` is a plain tensor, and
# ``set_state`` takes one. Think about what DCP must assume of a tensor that isn't a ``DTensor``.

from everyrank import check


def save_generator(generator: torch.Generator, path: str) -> None:
    raise NotImplementedError


def load_generator(generator: torch.Generator, path: str) -> None:
    raise NotImplementedError


# %%
# The check seeds each of two ranks, and then of three, differently and draws a little. Then it
# compares what comes next.


def test_generators(folder: str) -> None:
    path = f"{folder}/{dist.get_world_size()}_ranks"
    Path(path).mkdir(exist_ok=True)
    generator, restored = torch.Generator().manual_seed(dist.get_rank()), torch.Generator()
    torch.rand(5, generator=generator)
    save_generator(generator, path)
    load_generator(restored, path)
    expected, drawn = (torch.rand(4, generator=g) for g in (generator, restored))
    assert torch.equal(drawn, expected), "the restored generator doesn't go on as this rank's did"
    assert Path(path, ".metadata").exists(), "the folder holds no distributed checkpoint"


with tempfile.TemporaryDirectory() as empty:
    check(test_generators, empty)

# %%
# .. dropdown:: Solution
#
#    Give each rank's state a name of its own.
#
#    .. code-block:: python
#
#       def save_generator(generator: torch.Generator, path: str) -> None:
#           name = f"rank {dist.get_rank()}"
#           dcp.save({"random": {name: generator.get_state()}}, checkpoint_id=path)
#
#       def load_generator(generator: torch.Generator, path: str) -> None:
#           state = generator.get_state()
#           dcp.load({"random": {f"rank {dist.get_rank()}": state}}, checkpoint_id=path)
#           generator.set_state(state)
#
# .. dropdown:: A plausible wrong answer
#
#    DCP takes plain tensors of the same name for replicas, and writes only one. After resuming,
#    all ranks draw the same numbers.
#
#    .. code-block:: python
#
#       def save_generator(generator: torch.Generator, path: str) -> None:
#           dcp.save({"random": generator.get_state()}, checkpoint_id=path)
#
#       def load_generator(generator: torch.Generator, path: str) -> None:
#           state = generator.get_state()
#           dcp.load({"random": state}, checkpoint_id=path)
#           generator.set_state(state)
