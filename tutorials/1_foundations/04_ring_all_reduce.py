"""
Ring all-reduce
===============

Training on many devices sums a tensor the size of the model across all of them, at every step.
With a thousand ranks in place of four, how much more must each one send?

The script below is all-reduce, written from sends and receives. You will count its bytes, turn them
into seconds, and see when a tree does better. Read :lesson:`collectives` first.
"""

# %%

from everyrank import examples

examples.show("ring.py")

# %%
# Rank :math:`r` starts with a vector full of :math:`2^r`, so the binary digits of a subtotal say
# whose values are in it.

output = examples.show_run("torchrun --standalone --nproc-per-node 4 ring.py")
assert "the same as dist.all_reduce: True" in output

# %%
# Two laps of a ring
# ------------------
# Throughout, there are :math:`N` ranks, each has a vector of :math:`S` bytes, and each must end
# with the sum of them all. The script cuts the vector into :math:`N` *chunks*, and seats the ranks
# in a circle. At every step, each rank sends one chunk to the next rank and receives another from
# the one before. For the first :math:`N - 1` steps it adds what arrives to its own chunk, and
# passes that subtotal on. For :math:`N - 1` more it keeps what arrives, which by then is a finished
# sum. Here is the same function again, watched on every rank.

import math
import time
from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from torch.testing import assert_close

from everyrank import check, current_device, figures, launch, record, span

script = examples.load("ring.py")
exchange, ring_all_reduce = script.exchange, script.ring_all_reduce


def watch_ring() -> torch.Tensor:
    x = torch.full((dist.get_world_size(),), 2 ** dist.get_rank(), device=current_device())
    states = [x.clone()]
    ring_all_reduce(x, after_step=lambda: states.append(x.clone()))
    return torch.stack(states)


states = torch.stack(launch(watch_ring, world_size=4), dim=1)  # (steps + 1, ranks, chunks)
complete = states == 0b1111
assert torch.equal(complete[3], torch.eye(4, dtype=torch.bool))
assert complete[6].all() and not complete[5].all()

# %%
# Each stripe below is one rank's contribution to a chunk.

middles = [0.5, 1.5, 2.5, 3.5]
fig, axes = figures.subplots(2, 4, figsize=(6.4, 4.0), sharey=True)
for ax, step in zip(axes.flat, [0, 1, 2, 3, 3, 4, 5, 6], strict=True):
    ax.pcolormesh(torch.zeros(4, 4), cmap="Greys", vmin=-1, vmax=6, edgecolor="white", lw=2)
    for source in range(4):
        ranks, chunks = (states[step] & 2**source).nonzero().T.numpy()
        left = chunks + 0.16 + 0.17 * source
        ax.barh(ranks + 0.5, 0.17, 0.7, left, color=figures.rank_color(source))
    ax.set(xlim=(0, 4), ylim=(4, 0), xlabel="chunk")
    ax.set_xticks(middles, range(4))
    ax.set_yticks(middles, [f"rank {rank}" for rank in range(4)])
    ax.set_title(f"after step {step}" if step else "at the start", size=10)
axes[0, 0].set_ylabel("adding")
axes[1, 0].set_ylabel("copying")
fig.suptitle("One lap completes each chunk, and a second hands it round")
figures.show(
    fig,
    alt="Grids of four ranks by four chunks, with a coloured stripe for each rank's contribution. "
    "After three steps, the chunks on the diagonal have all four stripes. After six, all do.",
)

# %%
# Follow chunk 0: it leaves rank 1, gains a stripe at each stop, and is complete when it reaches
# rank 0. So after :math:`N - 1` steps, rank :math:`r` has the sum of chunk :math:`r`. That top row
# is a reduce-scatter. The bottom row, which copies the finished chunks to everyone, is an
# all-gather. On the site you can :ref:`step through this run <step-ring>`, rank by rank.
#
# Two simpler ways
# ----------------
# To see what the ring gains, compare it with the obvious way: rank 0 collects the vectors, adds
# them up, and sends the sum back.


def naive_all_reduce(x: torch.Tensor) -> None:
    if dist.get_rank() == 0:
        incoming = torch.empty_like(x)
        for peer in range(1, dist.get_world_size()):
            dist.recv(incoming, src=peer)
            x += incoming
        for peer in range(1, dist.get_world_size()):
            dist.send(x, dst=peer)
    else:
        dist.send(x, dst=0)
        dist.recv(x, src=0)


# %%
# Rank 0 sends :math:`N - 1` whole vectors, one after another, while the other ranks' connections
# sit idle. The busiest rank sets the pace, so its bytes are the ones to cut.
#
# In a *tree* the ranks share the work, as in a knockout tournament. In the first round 1 sends to 0
# while 3 sends to 2. In the second, 2 sends its subtotal to 0. Each round halves the number of
# ranks still in play, so rank 0 has the sum after :math:`\log_2 N` rounds, rounded up: ten for a
# thousand ranks. The sum then goes back along the same paths. But the messages are still whole
# vectors, and most ranks still wait most of the time.


def tree_all_reduce(x: torch.Tensor) -> None:
    rank, N = dist.get_rank(), dist.get_world_size()
    distances = [2**i for i in range(math.ceil(math.log2(N)))]
    incoming = torch.empty_like(x)
    for distance in distances:
        if rank % (2 * distance) == distance:
            dist.send(x, dst=rank - distance)
        elif rank % (2 * distance) == 0 and rank + distance < N:
            dist.recv(incoming, src=rank + distance)
            x += incoming
    for distance in reversed(distances):
        if rank % (2 * distance) == distance:
            dist.recv(x, src=rank - distance)
        elif rank % (2 * distance) == 0 and rank + distance < N:
            dist.send(x, dst=rank + distance)


# %%
# Counting the bytes
# ------------------
# All three must agree with ``dist.all_reduce`` and with a sum in one process, even where three
# ranks don't fill a tree and ten elements don't make equal chunks. ``record`` lists what they
# send, and ``span`` names a stretch of a rank's code, so that we can ask for the calls made
# ``during`` it.

ours = {"naive": naive_all_reduce, "tree": tree_all_reduce, "ring": ring_all_reduce}
algorithms = ours | {"PyTorch": dist.all_reduce}


def run_each(vectors: torch.Tensor) -> dict[str, torch.Tensor]:
    sums = {}
    for name, all_reduce in algorithms.items():
        sums[name] = vectors[dist.get_rank()].to(current_device(), copy=True)
        with span(name):
            all_reduce(sums[name])
    return sums


torch.manual_seed(0)
timelines = {}
for N, length in [(2, 12), (3, 10), (4, 12)]:
    vectors = torch.randn(N, length)
    with record() as timelines[N]:
        for sums in launch(run_each, vectors, world_size=N):
            assert_close(sums, dict.fromkeys(algorithms, vectors.sum(dim=0)))
print("On 2, 3 and 4 ranks, every algorithm gives every rank the sum.")

# %%
# Predict: with four ranks, how many vectors' worth does the busiest rank send in each algorithm?
# And which algorithm sends the least, over all ranks together?

S = 12 * torch.float32.itemsize
for N in (2, 4):
    busiest = {"naive": N - 1, "tree": math.log2(N), "ring": 2 * (N - 1) / N}
    sent = {name: {f"rank {r}": 0.0 for r in range(N)} for name in ours}
    for name, by_rank in sent.items():
        for send in timelines[N].collectives("send", during=name):
            by_rank[f"rank {send.rank}"] += send.bytes / S
        assert max(by_rank.values()) == busiest[name]
        assert sum(by_rank.values()) == 2 * (N - 1)

figures.show_bars(
    sent,
    title="The total is the same, but only the ring shares it evenly",
    xlabel="bytes sent, in multiples of S",
    alt="Vectors sent by each of four ranks. Naive: three by rank 0 and one by each other rank. "
    "Tree: two by ranks 0 and 2, one by the others. Ring: one and a half by every rank.",
)

# %%
# The ring doesn't win by sending less: all three send :math:`2(N-1)` vectors in total. It wins by
# balance. Each rank sends :math:`2(N-1)` chunks of :math:`S/N` bytes, which comes to
#
# .. math::
#
#    \frac{2(N-1)}{N} \, S
#
# That answers the opening question. For a vector of 1 GB, each of four ranks sends 1.5 GB, and each
# of a thousand 1.998 GB: a third more.
#
# From bytes to seconds
# ---------------------
# The ring pays for its balance with many small messages, and even an empty message takes time. The
# *latency* :math:`\alpha` is that fixed cost, and the *bandwidth* :math:`\beta` is the bytes per
# second that flow after it. So a message takes :math:`\alpha + S/\beta`. With 10 µs and 25 GB/s,
# 4 kB take 10.2 µs, and 1 GB takes 40 ms.
#
# To measure the two, bounce a tensor between two ranks and halve the time. Other programs can only
# slow a trial down, so we keep the best of several.

sizes = 4 ** np.arange(4, 13)  # In bytes, from 256 to 16 MiB.


def there_and_back(size: int) -> float:
    x = torch.zeros(size // 4, device=current_device())
    dist.barrier()
    began = time.perf_counter()
    if dist.get_rank() == 0:
        dist.send(x, dst=1)
        dist.recv(x, src=1)
    else:
        dist.recv(x, src=0)
        dist.send(x, dst=0)
    x[0].item()  # An accelerator runs behind Python. Reading a value waits for it.
    return time.perf_counter() - began


def best_seconds() -> list[float]:
    return [min(there_and_back(size) for _ in range(10)) for size in sizes]


# %%
# ``explain=False`` stops ``launch`` from inspecting every call, which adds latency. The fit is a
# straight line, weighted so that an error of 10% counts the same for any size of message.

one_way = np.array(launch(best_seconds, world_size=2, explain=False)[0]) / 2
seconds_per_byte, alpha = np.polyfit(sizes, one_way, deg=1, w=1 / one_way)
beta = 1 / seconds_per_byte

# %%
# The curve bends where the two terms are equal, at :math:`\alpha\beta` bytes: 250 kB in the example
# above. Well to the left of that, a message ten times as large is nearly free. This is why
# libraries pack many small tensors into one before they communicate.

fit = f"fit: latency {alpha * 1e6:.0f} µs, bandwidth {beta / 1e9:.1f} GB/s"
figures.show_curves(
    {"measured": (sizes, one_way * 1e6), fit: (sizes, (alpha + sizes / beta) * 1e6)},
    reference=fit,
    xscale="log",
    yscale="log",
    xlabel="message size (bytes)",
    ylabel="time one way (µs)",
    title="A small message costs far more per byte",
    alt="Time against message size, on logarithmic axes, as measured and as fitted. The fit is "
    "flat for small messages, then bends and rises in proportion to the size.",
)

# %%
# Your numbers will differ, also from run to run: between CPU ranks on one machine, the "network" is
# the operating system copying memory.
#
# Ring or tree?
# -------------
# An algorithm's time is its number of steps, times the cost of one step's message. Take a cluster
# in which every rank has a *link*, a connection to the others, of its own, with 10 µs and 25 GB/s.


def predicted_seconds(N: int, S: float, alpha: float, beta: float) -> dict[str, float]:
    return {
        "naive": 2 * (N - 1) * (alpha + S / beta),
        "tree": 2 * math.ceil(math.log2(N)) * (alpha + S / beta),
        "ring": 2 * (N - 1) * (alpha + S / N / beta),
    }


print(f"{'ranks':>5}{'vector':>8}", *(f"{name + ', ms':>12}" for name in ours))
for label, size, winner in [("4 kB", 4e3, "tree"), ("1 GB", 1e9, "ring")]:
    for N in (8, 1024):
        times = predicted_seconds(N, size, alpha=10e-6, beta=25e9)
        assert times[winner] == min(times.values())
        print(f"{N:>5}{label:>8}", *(f"{1000 * seconds:12.2f}" for seconds in times.values()))

# %%
# A rank's bytes in the ring hardly grow with :math:`N`, but its steps do. So the tree wins for
# small vectors and the ring for large ones. NCCL has both, among others, and chooses for each call.
# Its trees also send in chunks, so they handle large vectors much better than ours.
#
# On one machine's CPU, the ring may do no better than the naive version. The prediction leaves out
# the additions, and gives each rank its own link. CPU ranks share a few cores and one memory, so
# what counts is the *total* of bytes, which is the same for all three.
#
# Each algorithm also adds in its own order, and addition rounds. The ranks of one run agree
# exactly, because each sum is computed once and then copied. But expect the last digits to move
# when you change the backend or the number of ranks.
#
# In depth: bus bandwidth
# -----------------------
# Is an all-reduce as fast as its links allow? Its size over its time, the *algorithm bandwidth*,
# can't tell you: on perfect links of 25 GB/s, that falls from 25 with two ranks to 12.5 with a
# thousand. *Bus bandwidth*, which NVIDIA's `nccl-tests
# <https://github.com/NVIDIA/nccl-tests/blob/master/doc/PERFORMANCE.md>`_ report, multiplies it by
# :math:`2(N-1)/N`. That counts what a rank of a ring sends, whichever algorithm ran, so you can
# compare it with the speed of a link. It can exceed that speed where the network's switches do some
# of the adding.
#
# On a new cluster, measure it for growing vectors before you train. If it levels off far below the
# speed of the links, look for the slow one: every chunk crosses nearly every link of a ring twice,
# so the slowest sets the pace.
#
# Next, :lesson:`groups_and_meshes` runs collectives among only some ranks.
#
# Exercise
# --------
# For a tiny vector only the steps matter, and the tree takes :math:`2 \log_2 N`: six on eight
# ranks. The *butterfly* takes half as many. In each step every rank swaps its whole subtotal with
# one partner, and both add. Write it for a number of ranks that is a power of two. Communicate only
# through ``swap``, which takes the same arguments as ``exchange``.


def butterfly_all_reduce(x: torch.Tensor, swap: Callable[..., None] = exchange) -> None:
    """Overwrite x with its sum over the ranks, in log2(N) calls of swap."""
    raise NotImplementedError


# %%
# The check runs on four ranks and on eight. It gives them 1, 10, 100 and so on, so that each digit
# of the result counts one rank.


def test_butterfly() -> None:
    ranks, steps = dist.get_world_size(), 0

    def counted(outgoing: torch.Tensor, dst: int, incoming: torch.Tensor, src: int) -> None:
        nonlocal steps
        steps += 1
        exchange(outgoing, dst, incoming, src)

    x = torch.full((3,), 10 ** dist.get_rank(), device=current_device())
    butterfly_all_reduce(x, counted)
    total, fewest = int("1" * ranks), int(math.log2(ranks))
    assert x.tolist() == [total] * 3, f"x is {x.tolist()}, but each element should be {total}"
    assert steps == fewest, f"{ranks} ranks need {fewest} calls of swap, but this rank made {steps}"


check(test_butterfly, world_size=(4, 8))

# %%
# .. dropdown:: Solution
#
#    Partners differ in one binary digit of their ranks, so each is the other's partner. After each
#    step, a subtotal covers twice as many ranks.
#
#    .. code-block:: python
#
#       def butterfly_all_reduce(x: torch.Tensor, swap: Callable[..., None] = exchange) -> None:
#           incoming = torch.empty_like(x)
#           for digit in range(int(math.log2(dist.get_world_size()))):
#               partner = dist.get_rank() ^ 2**digit
#               swap(x, partner, incoming, partner)
#               x += incoming
#
# .. dropdown:: A plausible wrong answer
#
#    The distances are right, but the choice isn't mutual. Rank 0 waits for rank 1, which waits for
#    rank 2, and so on round the circle.
#
#    .. code-block:: python
#
#       def butterfly_all_reduce(x: torch.Tensor, swap: Callable[..., None] = exchange) -> None:
#           incoming = torch.empty_like(x)
#           for digit in range(int(math.log2(dist.get_world_size()))):
#               partner = (dist.get_rank() + 2**digit) % dist.get_world_size()
#               swap(x, partner, incoming, partner)
#               x += incoming
