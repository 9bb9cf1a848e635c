"""
Compiled collectives
====================

``torch.compile`` speeds up your model on one device. What does it do with the collectives, and
what can go wrong when every rank runs a compiler of its own? Read :lesson:`ddp_from_scratch` and
:lesson:`fsdp` first.
"""

# %%
# The script
# ----------
# To compile the script of :lesson:`fsdp`, compile each block. ``block.compile()`` is
# ``torch.compile`` in place, which keeps ``_orig_mod.`` out of a checkpoint's keys.

from everyrank import examples

examples.show("ladder/fsdp_compiled.py", since="ladder/fsdp.py")

# %%

output = examples.show_run("torchrun --standalone --nproc-per-node 2 fsdp_compiled.py")
assert examples.losses(output) == examples.losses(examples.run("python one_device.py"))

# %%
# The losses are still those of ``one_device.py``.
#
# ``torch.compile`` has three parts. At the first call, *Dynamo* runs your Python on tensors that
# have shapes but no data, and captures the operations as a *graph*. *AOTAutograd* derives the
# backward pass's graph from it. Then a compiler *backend*, no relation of Gloo or NCCL, turns each
# graph into something to run.
#
# The default backend, Inductor, generates *fused* kernels, which do several operations in one pass
# over memory, and that is where the speed comes from. **This lesson never runs Inductor**, which
# needs a C++ compiler on the CPU and is slow to start, so nothing here gets faster. On
# accelerators, set ``BACKEND`` to ``"inductor"``, and measure after the first steps.
#
# Seeing the graphs
# -----------------
# Put ``TORCH_LOGS=aot_graphs`` before the command, and PyTorch prints each forward and backward
# graph. We want to count them too, and see when they run. So here is a backend that runs them as
# they are, like ``"aot_eager"``, but keeps them and marks each run on the timeline.

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from functorch.compile import make_boxed_func
from torch import fx, nn
from torch._dynamo.backends.common import aot_autograd  # PyTorch documents it for custom backends.
from torch.testing import assert_close

from everyrank import current_device, figures, launch, record, span, tiny

Graphs = dict[str, list[fx.GraphModule]]


def recording_backend() -> tuple[Callable, Graphs]:
    torch.compiler.reset()  # Forget whatever this process compiled before.
    graphs: Graphs = {"forward": [], "backward": []}

    def keep(phase: str, graph: fx.GraphModule, example_inputs: list) -> Callable:
        graphs[phase].append(graph)
        return make_boxed_func(span(phase)(graph.forward))

    forward, backward = partial(keep, "forward"), partial(keep, "backward")
    return aot_autograd(fw_compiler=forward, bw_compiler=backward), graphs


def has_a_collective(graphs: Graphs) -> bool:
    return any("c10d" in graph.code for graph in graphs["forward"] + graphs["backward"])


# %%
# FSDP2: compile the blocks
# -------------------------
# FSDP2's collectives are not in your model. After ``fully_shard(block)``, one hook all-gathers the
# block's weights before it runs, and another reduce-scatters its gradients afterwards. Dynamo
# doesn't trace those hooks, so a graph of the whole model would break at every block. That is why
# the script compiles what lies between them. This model has two blocks: how many compilations will
# that take?

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

(tokens,), (targets,) = tiny.text_batches(steps=1, batch_size=8)


def make_model() -> tiny.Transformer:
    torch.manual_seed(0)
    return tiny.Transformer(width=160, depth=2)


def my_share(x: torch.Tensor) -> torch.Tensor:
    return x.chunk(dist.get_world_size())[dist.get_rank()].to(current_device(), copy=True)


def three_steps(model: nn.Module) -> list[torch.Tensor]:
    # The first pass compiles, and DDP rearranges its buckets in the second.
    for name in ("warm-up", "warm-up", "step"):
        model.zero_grad()
        dist.barrier()
        with span(name):
            tiny.loss(model(my_share(tokens)), my_share(targets)).backward()
    return [p.grad for p in model.parameters()]


def compiled_fsdp() -> list[torch.Tensor]:
    backend, graphs = recording_backend()
    mesh = init_device_mesh(current_device().type, (dist.get_world_size(),))
    model = make_model().to(current_device())
    for block in model.blocks.values():
        block.compile(backend=backend, fullgraph=True)
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)
    gradients = three_steps(model)
    assert len(graphs["forward"]) == len(graphs["backward"]) == 1 and not has_a_collective(graphs)
    return [gradient.full_tensor() for gradient in gradients]


reference = make_model()
tiny.loss(reference(tokens), targets).backward()
expected = [p.grad for p in reference.parameters()]
W = sum(p.nbytes for p in reference.parameters())

with record() as timeline:
    for gradients in launch(compiled_fsdp):
        assert_close(gradients, expected)

runs = len(timeline.spans("forward", rank=0, during="step"))
gathered, scattered = (
    sum(call.bytes for call in timeline.collectives(name, rank=0, during="step"))
    for name in ("all_gather", "reduce_scatter")
)
R = W - sum(p.nbytes for p in reference.blocks.parameters())
assert (runs, gathered, scattered) == (len(reference.blocks), 2 * W - R, W)
print(f"One forward graph, run {runs} times, with no collective in it.")
print(f"W = {W:,}, R = {R:,}; all-gathered: {gathered:,}; reduce-scattered: {scattered:,}")

# %%
# One. Weights are inputs to a graph, so blocks of the same shape share it. The traffic is the
# :math:`2W-R` and :math:`W` of :lesson:`fsdp`, where :math:`R` is the weights outside the blocks:
# compiling changed no byte of it. So compile when computation is what takes the time, and only once
# the uncompiled program equals one process.
#
# DDP: a graph that is cut on purpose
# -----------------------------------
# DDP also communicates from hooks. They start an all-reduce as the gradients appear, a bucket at a
# time, while the backward pass goes on. But a compiled backward graph is a single step to autograd,
# and hands over all its gradients at its end. So when DDP calls a model that is compiled whole,
# Dynamo cuts the captured graph into pieces of about a bucket each. Our model fills several buckets
# of 1 MiB, the smallest size that Dynamo accepts. Predict what happens if the model's first call,
# which compiles it, comes before you wrap it.

from torch.nn.parallel import DistributedDataParallel


def compiled_ddp(call_first: bool) -> list[torch.Tensor]:
    backend, graphs = recording_backend()
    model = make_model().to(current_device())
    model.compile(backend=backend, fullgraph=True)
    if call_first:
        model(my_share(tokens))
    gradients = three_steps(DistributedDataParallel(model, bucket_cap_mb=1))
    assert not has_a_collective(graphs)
    return gradients


timelines = {}
for title, call_first in {"First called by DDP": False, "Called before wrapping": True}.items():
    with record() as timelines[title]:
        for gradients in launch(compiled_ddp, call_first):
            assert_close(gradients, expected)
    pieces = timelines[title].spans("backward", rank=0, during="step")
    calls = timelines[title].collectives("all_reduce", rank=0, during="step")
    early = sum(call.start < pieces[-1].end for call in calls)
    assert sum(call.bytes for call in calls) == W
    assert (len(pieces) == 1) == (early == 0) == call_first
    print(f"{title}: {len(pieces)} backward graph(s), {early} of {len(calls)} all-reduces early")

# %%
# Both runs give one process's gradients, and both all-reduce :math:`W` bytes, the size of the
# weights. They differ in when. Each coloured bar is one run of a graph: pale for forward, dark for
# backward.

figures.show_timeline(
    timelines,
    during="step",
    title="With a graph for each bucket, communication starts early",
    alt="Two timelines of a step on two ranks. In the first, backward is several graphs, with "
    "all-reduces starting in between. In the second, every all-reduce follows one long graph.",
)

# %%
# The cuts cost some fusion and buy back the overlap, but a graph that was compiled outside DDP is
# reused whole. (``torch._dynamo.config.optimize_ddp = False`` turns them off too.) They are made
# after the capture, which is why ``fullgraph=True`` didn't object. Read the order in this picture,
# not the durations: on a CPU, computing and communicating compete for the same cores.
#
# A collective inside the graph
# -----------------------------
# Your own code may call collectives too. A compiler may move, merge or delete an operation, and it
# learns what is safe from the graph's edges: which operation uses whose result. An asynchronous
# ``dist.all_reduce`` overwrites its tensor at some later time, and its handle's ``wait()`` takes no
# tensor and returns none. So no edge says that the wait must come before the tensor's next use.
#
# A *functional collective* supplies the edges. It leaves its input alone and returns a new tensor,
# and the wait is an operation from a tensor to a tensor. The module's name has an underscore, so it
# may change between releases, but DTensor communicates through it. Here we subtract the global
# batch's mean from each rank's share. Predict how many all-reduces each pass will hold.

import torch.distributed._functional_collectives as funcol


def global_sum(x: torch.Tensor) -> torch.Tensor:
    return funcol.all_reduce(x, "sum", dist.group.WORLD)


def center(x: torch.Tensor) -> torch.Tensor:
    total = global_sum(x.sum(0))
    return x - total / (len(x) * dist.get_world_size())


torch.manual_seed(0)
batch, upstream = torch.randn(2, 8, 3)  # Each is (samples, features).


def listing(graph: fx.GraphModule) -> str:
    lines = []
    for node in graph.graph.nodes:
        if node.op == "call_function":
            inputs = ", ".join(source.name for source in node.all_input_nodes)
            lines.append(f"{node.name:>15} = {node.target}({inputs})")
    return "\n".join(lines)


def compile_center() -> tuple[torch.Tensor, torch.Tensor, dict[str, str]]:
    backend, graphs = recording_backend()
    x = my_share(batch).requires_grad_()
    y = torch.compile(center, backend=backend, fullgraph=True)(x)
    y.backward(my_share(upstream))
    return y.detach(), x.grad, {phase: listing(graph) for phase, (graph,) in graphs.items()}


whole = batch.clone().requires_grad_()
centered = whole - whole.mean(0)
centered.backward(upstream)

outputs, gradients, captured = zip(*launch(compile_center), strict=True)
assert_close(torch.cat(outputs), centered)
assert_close(torch.cat(gradients), whole.grad)
for phase, graph in captured[0].items():
    assert graph.count(".all_reduce.") == 1
    print(f"{phase}:\n{graph}")

# %%
# One each, and the output and the gradient equal one process's. The listing shows only tensor
# arguments: ``primals`` are the function's inputs, and ``tangents`` the gradients of its outputs.
#
# ``all_reduce`` starts the communication, and the only way to its result leads through
# ``wait_tensor``. A compiler is now free to put unrelated work between the two, which is how it
# can overlap communication with computation. Outside ``torch.compile``, the same call returns an
# ``AsyncCollectiveTensor``, which waits when it is first used.
#
# We never wrote the second all-reduce. Every rank's output depends on every rank's input, so the
# gradients must cross between ranks too, and functional collectives know their own derivatives.
#
# Graph breaks
# ------------
# At something that it can't capture, Dynamo ends the graph, lets Python run that part, and starts
# a new graph. This is a *graph break*. The answer stays right and often nothing warns you,
# but no optimization reaches across the break. Which of these three has one?


def in_place(x: torch.Tensor) -> torch.Tensor:
    total = x.sum(0)
    dist.all_reduce(total)
    return x - total / (len(x) * dist.get_world_size())


def with_a_handle(x: torch.Tensor) -> torch.Tensor:
    total = x.sum(0)
    work = dist.all_reduce(total, async_op=True)
    work.wait()
    return x - total / (len(x) * dist.get_world_size())


def with_a_branch(x: torch.Tensor) -> torch.Tensor:
    total = global_sum(x.sum(0))
    if total.isnan().any():
        return x
    return x - total / (len(x) * dist.get_world_size())


def find_breaks(function: Callable) -> tuple[int, bool, str]:
    backend, graphs = recording_backend()
    y = torch.compile(function, backend=backend)(my_share(batch))
    assert_close(y, my_share(batch - batch.mean(0)))
    torch.compiler.reset()
    try:
        torch.compile(function, backend="aot_eager", fullgraph=True)(my_share(batch))
        verdict = "accepted"
    except RuntimeError as error:
        verdict = str(error).splitlines()[0]
    return len(graphs["forward"]), has_a_collective(graphs), verdict


functions = [in_place, with_a_handle, with_a_branch]
found = launch(lambda: [find_breaks(function) for function in functions])[0]
assert [row[:2] for row in found] == [(1, True), (2, False), (2, True)]
for function, (count, inside, verdict) in zip(functions, found, strict=True):
    assert (verdict == "accepted") == (count == 1)
    print(f"{function.__name__}: {count} graph(s), all-reduce {'inside' if inside else 'outside'}")
    print(f"    fullgraph=True: {verdict}")

# %%
# A plain ``dist.all_reduce`` is fine: Dynamo rewrites it into the functional one. It can't do that
# with a handle. And it can't follow an ``if`` on a tensor's value, because it has no values;
# ``torch.where`` would make the same choice inside the graph. To list a program's breaks without
# stopping it, run it with ``TORCH_LOGS=graph_breaks``.
#
# Ranks that compile differently
# ------------------------------
# Each rank compiles alone, for the inputs that it sees. A graph comes with *guards*, conditions
# such as "``x`` has 4 rows", and when one fails, that rank compiles again. Here rank 1's third
# batch is short. We run it twice, the second time with ``dynamic=True``, which asks for one graph
# that leaves the sizes open.


def short_batch(dynamic: bool | None) -> int:
    backend, graphs = recording_backend()
    compiled = torch.compile(lambda x: global_sum(x.sum(0)), backend=backend, dynamic=dynamic)
    for rows in [(4, 4), (4, 4), (4, 2)]:
        x = torch.ones(rows[dist.get_rank()], 3, device=current_device())
        assert compiled(x).tolist() == [sum(rows)] * 3
    return len(graphs["forward"])


counts = launch(lambda: (short_batch(dynamic=None), short_batch(dynamic=True)))
assert counts == [(1, 1), (2, 1)]
for rank, (by_default, dynamic) in enumerate(counts):
    print(f"rank {rank}: {by_default} compilation(s), or {dynamic} with dynamic=True")

# %%
# The sums are right, because both of rank 1's graphs make the same collective as rank 0's. But
# while rank 1 compiled, rank 0 sat in its all-reduce. With Inductor and a large model that can take
# minutes, which count against the group's timeout, and the ranks may take turns at it. Pad batches
# to one shape, or leave the sizes open: ``torch._dynamo.mark_dynamic`` does so for one dimension.
# ``TORCH_LOGS=recompiles`` names the failed guard.
#
# In depth: graphs that disagree
# ------------------------------
# Ranks' graphs can also disagree about their collectives. A group pairs calls by their order alone,
# and no edge of a graph says that two independent collectives must keep theirs. So let us write a
# backend with a sensible-looking optimization: do the cheapest sum first, so that its all-reduce
# can start sooner.


def two_sums(images: torch.Tensor, texts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return global_sum(images.sum()), global_sum(texts.sum())


def cheapest_first(module: fx.GraphModule, example_inputs: list) -> Callable:
    def cost(call: fx.Node) -> int:
        return call.args[0].args[0].meta["example_value"].numel()

    calls = [node for node in module.graph.nodes if "all_reduce" in str(node.target)]
    for call in sorted(calls, key=cost):
        for node in (call.args[0], call, *call.users):  # The sum, the all-reduce, the wait.
            module.graph.output_node().prepend(node)
    module.recompile()
    return module.forward


def count_samples() -> dict[str, list[int]]:
    torch.compiler.reset()
    sizes = [(2, 30), (40, 5)][dist.get_rank()]
    images, texts = (torch.ones(size, device=current_device()) for size in sizes)
    padded = [nn.functional.pad(x, (0, 64 - len(x))) for x in (images, texts)]
    reordered = torch.compile(two_sums, backend=cheapest_first, fullgraph=True, dynamic=False)
    totals = {
        "not compiled": two_sums(images, texts),
        "reordered": reordered(images, texts),
        "reordered, equal shapes": reordered(*padded),
    }
    return {name: [int(total.item()) for total in pair] for name, pair in totals.items()}


first, second = launch(count_samples)
for name in first:
    print(f"{name:>23}: [images, texts] = {first[name]} on rank 0, {second[name]} on rank 1")
for totals in (first, second):
    assert totals["not compiled"] == totals["reordered, equal shapes"] == [2 + 40, 30 + 5]
assert first["reordered"] == second["reordered"][::-1] == [2 + 5, 30 + 40]

# %%
# Rank 0 had fewer images and rank 1 fewer texts, so they chose opposite orders, and one rank's
# images were added to the other's texts. Each graph is right by itself, and nothing was raised.
# Had the two all-reduces differed in size, the job might have hung or crashed (:lesson:`hangs`). On
# NCCL it might also have gone on with corrupt data.
#
# The faulty backend is ours, but the danger is real. It is why PyTorch by default won't delete or
# recompute a collective, even where that looks safe on one rank. Before you switch on a pass that
# reorders or merges communication, make sure that all ranks compile from the same shapes, as the
# padding did here.
#
# Next, :lesson:`sharded_checkpoints` saves a model that no rank has whole, compiled or not.
#
# Exercise
# --------
# Each rank holds a shard of a gradient. Scale the shards down, if need be, so that the norm of the
# whole gradient is at most ``limit``. Your function must compile into one graph.

from everyrank import check


def clip(shard: torch.Tensor, limit: float) -> torch.Tensor:
    """Return this rank's shard of the clipped gradient."""
    raise NotImplementedError


# %%
# The check tries a gradient above the limit and one below it, first as plain Python and then with
# ``fullgraph=True``, on two ranks and on three.


def test_clip() -> None:
    torch.compiler.reset()
    for function in (clip, torch.compile(clip, backend="aot_eager", fullgraph=True)):
        large, small = (3 * batch / batch.norm(), 0.5 * batch / batch.norm())
        result = function(my_share(large), 2.0)
        assert torch.allclose(result, my_share(large) * 2 / 3), "a whole norm of 3 didn't become 2"
        result = function(my_share(small), 2.0)
        assert torch.allclose(result, my_share(small)), "a gradient below the limit was changed"


check(test_clip)

# %%
# .. dropdown:: Solution
#
#    Squares add up across shards, and ``clamp`` does the work of ``if norm > limit``.
#
#    .. code-block:: python
#
#       def clip(shard: torch.Tensor, limit: float) -> torch.Tensor:
#           squares = funcol.all_reduce(shard.square().sum(), "sum", dist.group.WORLD)
#           return shard * (limit / squares.sqrt()).clamp(max=1.0)
#
# .. dropdown:: A plausible wrong answer
#
#    This calls the functional collective as if it were ``dist.all_reduce``. Its input stays as it
#    was, so each rank clips by the norm of its own shard.
#
#    .. code-block:: python
#
#       def clip(shard: torch.Tensor, limit: float) -> torch.Tensor:
#           squares = shard.square().sum()
#           funcol.all_reduce(squares, "sum", dist.group.WORLD)
#           return shard * (limit / squares.sqrt()).clamp(max=1.0)
