"""
Making CIFAR-10 fast
====================

Your training is correct, and slow. Where does the time go, and which of the usual tips will help?

You will run a fast script, and then find out why it is fast: profile an ordinary loop, remove its
costs one at a time while checking that the losses stay the same, and change the training itself so
that it needs fewer images. Read :lesson:`cifar_training` first. The times here are one CPU's.
"""

# %%
# The script
# ----------
# This is where the lesson ends up: plain PyTorch, with no ``DataLoader`` in the loop, a first layer
# that is computed and not learned, and an optimizer of its own for the convolutions.

from everyrank import examples

examples.show("cifar_fast.py")

# %%
# As in :lesson:`cifar_training`, the images are CIFAR-10's, or generated shapes if you are offline.

from everyrank.cifar import LeNet, Split, lesson_data, normalize

data = lesson_data(share=True)
source = "Generated shapes, not CIFAR-10" if data.generated else data.name

# %%
# Here are its first updates. Without the last two flags it runs three epochs and scores the model.

output = examples.show_run(
    "torchrun --standalone --nproc-per-node 2 cifar_fast.py --max-steps 4 --log-interval 1"
)
assert examples.losses(output)[-1] < examples.losses(output)[0]

# %%
# Profile first
# -------------
# This loop is the textbook's: a ``Dataset`` that converts one image at a time, a ``DataLoader``,
# DDP and Adam, with a per-rank batch of eight. Three switches, off for now, select the changes to
# come. Each phase is marked as a ``span``. Predict which phase is the longest.

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from PIL import Image
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader

from everyrank import check, current_device, figures, launch, record, span

shuffled = torch.randperm(len(data.train.labels), generator=torch.Generator().manual_seed(0))
sample = Split(*(tensor[shuffled[:640]] for tensor in data.train))
PHASES = ["data", "forward", "backward", "optimizer"]


class OneAtATime(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self.pixels, self.labels = images.permute(0, 2, 3, 1).numpy(), labels.tolist()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        photo = Image.fromarray(self.pixels[index])
        image = torch.frombuffer(bytearray(photo.tobytes()), dtype=torch.uint8).view(32, 32, 3)
        return normalize(image.permute(2, 0, 1).contiguous()), self.labels[index]


def batches(size: int, resident: bool) -> Iterable[Any]:
    images, labels = (tensor[dist.get_rank() :: dist.get_world_size()] for tensor in sample)
    if not resident:
        return DataLoader(OneAtATime(images, labels), size)
    images, labels = images.contiguous().to(current_device()), labels.to(current_device())
    return zip(map(normalize, images.split(size)), labels.split(size), strict=True)


def train(
    resident: bool,
    fused: bool,
    channels_last: bool,
    size: int = 8,
    mark: Callable[..., Any] = span,
    images: int = len(sample.labels),
) -> torch.Tensor:
    torch.backends.cudnn.allow_tf32 = False  # So that we can compare losses: see below.
    torch.manual_seed(0)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    ddp = DistributedDataParallel(LeNet().to(current_device(), memory_format=layout))
    optimizer = torch.optim.Adam(ddp.parameters(), 1e-3, fused=fused, foreach=False)
    stream, losses = iter(batches(size, resident)), []
    for _ in range(images // (size * dist.get_world_size())):
        with mark("data"):
            x, y = next(stream)
            x, y = x.to(current_device(), memory_format=layout), y.to(current_device())
        with mark("forward"):
            loss = cross_entropy(ddp(x), y)
        with mark("backward"):
            loss.backward()
        with mark("optimizer"):
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


# %%
# The first steps pay for one-off work, and other programs can only add time. So we take each
# phase's quickest run, times the number of steps. ``time_it`` also counts the all-reduces.

versions = {
    "textbook": (False, False, False, 8),
    "+ resident data": (True, False, False, 8),
    "+ fused Adam": (True, True, False, 8),
    "+ channels-last": (True, True, True, 8),
    "+ batch of 128": (True, True, True, 64),
}
all_reduces = dict.fromkeys(versions, 0)


def time_it(name: str) -> torch.Tensor:
    with record() as timeline:
        losses = launch(train, *versions[name])[0]
    all_reduces[name] = len(timeline.collectives("all_reduce", rank=0))
    best = {phase: min(s.end - s.start for s in timeline.spans(phase)) for phase in PHASES}
    phases = (f"{phase} {1000 * best[phase] * len(losses):.0f} ms" for phase in PHASES)
    print(f"{name + ':':17}", ", ".join(phases))
    return losses


textbook = time_it("textbook")

# %%
# The backward pass does about twice the arithmetic of the forward pass. It also holds DDP's
# all-reduce, and with it any wait for the other rank.
#
# The same training, with less overhead
# -------------------------------------
# With a model this small, much of a step is not arithmetic but the fixed cost of each call from
# Python into a kernel. On a GPU that is truer still. So make fewer, larger calls.
#
# **Resident data.** CIFAR-10's training images are about 150 MB as bytes. Keep them on the device
# as one tensor, and convert a whole batch in each call.
#
# **A fused optimizer** updates all parameters in one call, where the plain one makes several calls
# for each. (On a GPU, PyTorch's default, ``foreach``, lies between the two. Our loop turns it off.)
#
# **Channels-last** stores the colours of a pixel side by side. The shapes stay as they are, but
# convolution and pooling kernels can use vector instructions without reordering their input first.
#
# None of these may change the training, and a few steps' losses are enough to show it. That needs
# true float32. By default, convolutions on NVIDIA's recent GPUs may round their inputs to *TF32*,
# which keeps about three digits, and whether they do depends on the kernel that a layout gets. So
# ``train`` turns TF32 off. Leave it on when you are not comparing.

for name in ("+ resident data", "+ fused Adam", "+ channels-last"):
    assert_close(time_it(name)[:10], textbook[:10], rtol=1e-3, atol=0)
print("All three leave the losses as they were, up to rounding.")

# %%
# Fewer steps
# -----------
# What is left is paid once a step: the remaining calls, and an all-reduce that costs the same
# however few images the step had. A global batch of 128 in place of 16 pays both an eighth as
# often.

time_it("+ batch of 128")
assert all_reduces["+ batch of 128"] * 8 == all_reduces["textbook"]

# %%
# Judge each change by the phase that it touches. On a busy machine the times can even come out in
# the wrong order, and a change that helps on one machine can hurt on another. The number of calls
# is exact, and ``torch.profiler`` lists them. We count the operators that no other operator called.

import os

from torch.profiler import ProfilerActivity, profile, record_function


def count_calls(name: str) -> dict[str, int]:
    os.environ["KINETO_LOG_LEVEL"] = "6"  # Otherwise the profiler logs to stderr.
    with profile(activities=[ProfilerActivity.CPU], acc_events=True) as profiler:
        train(*versions[name], mark=record_function, images=256)
    counts, phase = dict.fromkeys(PHASES, 0), None
    for event in sorted(profiler.events(), key=lambda event: event.time_range.start):
        caller = event.cpu_parent.name if event.cpu_parent else ""
        if event.name in PHASES:
            phase = event.name
        elif phase and event.name.startswith("aten::") and not caller.startswith("aten::"):
            counts[phase] += 1
    return counts


calls = {name: launch(count_calls, name)[0] for name in versions}
plain, resident, fused, lean, large = calls.values()
assert resident["data"] < plain["data"] / 2 and fused["optimizer"] < resident["optimizer"] / 2
assert sum(lean.values()) < 0.7 * sum(plain.values())
assert sum(large.values()) < sum(lean.values()) / 4

# %%

figures.show_bars(
    calls,
    xlabel="calls on one rank, for 256 images",
    label="{:,.0f}",
    title=f"The same images, in far fewer calls\n{source}",
    alt=f"{source}: calls per phase in five versions of the loop. Resident data shrinks the data's "
    "part, fused Adam the optimizer's, and the large batch every part.",
)

# %%
# Channels-last changes what calls cost, not their number. To judge it, time it on a quiet machine.
#
# It is tempting to stop here and report images per second. But the large batch is another kind of
# change: the model gets an eighth of the updates, and learns less from each image. What you want is
# *time to accuracy*, on held-out images. A large batch pays only if each update counts for more.
#
# Better steps
# ------------
# Two ideas from Keller Jordan's
# `cifar10-airbench <https://github.com/KellerJordan/cifar10-airbench>`_ do that. Both cure the same
# ill: a few directions dominate, and gradient descent crawls along all the others.
#
# In the *input*, neighbouring pixels are nearly equal, so a patch's brightness drowns its edges.
# **Whitening** is a fixed first layer that rotates each 2 by 2 patch onto its principal components
# and scales them all to one variance. The weakest components, fine patterns of colour, have
# thousands of times less variance than brightness has, so the script finds them in float64.

script = examples.load("cifar_fast.py")
whitening = script.whitening(sample.images)  # (12 features, 12 values in a patch)

patches = nn.functional.unfold(normalize(sample.images), 2, stride=2).transpose(0, 1).flatten(1)
covariance = patches.double() @ patches.double().T / patches.shape[1]
assert torch.linalg.cond(covariance) > 2000  # the largest variance over the smallest
assert_close(whitening @ covariance @ whitening.T, torch.eye(12, dtype=torch.float64))

# %%
# Recipes often add a small constant to each variance, because grey images would have some of zero.
# A component that is weaker than the constant then stays weak, and in a JPEG copy of CIFAR-10 the
# weakest has a variance of only 0.0001.
#
# In the *gradient* of a weight matrix, a few singular values dwarf the rest. **Muon** keeps the
# singular vectors of the momentum and evens out its singular values. The three rounds of a
# polynomial in ``orthogonalize`` get close enough without a decomposition. PyTorch has
# ``torch.optim.Muon``, but it takes only matrices, and a convolution's weight has four dimensions.
#
# The script's network now runs three times, at a constant rate. It sees each image once, so its
# training loss is also a fair test. DDP has averaged the gradients before Muon sees them, so the
# replicas' weights stay equal. Our Muon assumes that every convolution that isn't frozen gets a
# gradient.


def race(split: Split, whiten: bool, muon: bool) -> torch.Tensor:
    model = script.make_model(whitening if whiten else torch.eye(12)).to(current_device())
    images, labels = (tensor.to(current_device()) for tensor in split)
    batches = torch.arange(len(labels)).view(-1, 128)
    losses = script.train(model, images, labels, batches, [1.0] * len(batches), muon)
    mean = torch.stack(list(losses)) / dist.get_world_size()
    dist.all_reduce(mean)
    return mean


once = Split(*(tensor[shuffled[:7680]] for tensor in data.train))
curves = {
    "Adam": launch(race, once, False, False)[0],
    "Adam, whitened": launch(race, once, True, False)[0],
    "Muon, whitened": launch(race, once, True, True)[0],
}
assert curves["Muon, whitened"][-20:].mean() < curves["Adam"][-20:].mean()

# %%

so_far = 640 * torch.arange(1, 13)
figures.show_curves(
    {name: (so_far, curve.view(-1, 5).mean(dim=1)) for name, curve in curves.items()},
    xlabel="images seen",
    ylabel="cross-entropy (nats)",
    title=f"Whitening with Muon learns more from the same images\n{source}",
    alt=f"{source}: three falling loss curves. Muon with whitening ends below Adam.",
)

# %%
# Muon gives the larger part of the gain. Whitening alone ends a little ahead on CIFAR-10. On the
# generated shapes it does little or even hurts, depending on the seed: their finest detail is only
# noise, which whitening amplifies, whereas a photograph's is edges. So measure a borrowed trick on
# your own data. And this is one seed with untuned rates: enough to show a mechanism, too little to
# rank optimizers.
#
# The whole recipe
# ----------------
# :doc:`The course's trainer </cifar>` goes further than the script. It adds a wider network, label
# smoothing, shifts of a pixel, and flips that alternate between epochs, so that two epochs in a row
# never show the same side of an image. On one machine's CPUs it also averages gradients through
# shared memory, with a DDP communication hook. :doc:`/performance` plots its accuracy against time.
#
# .. code-block:: bash
#
#    python -m everyrank.cifar --download --nproc 2 --recipe fast
#
# On an accelerator, add two habits. Compute in 16 bits (:lesson:`mixed_precision`). And read no
# value from the device inside the loop, since each ``loss.item()`` makes Python wait when it could
# be queueing the next step. For the same reason, spans there time only the queueing: use
# ``torch.profiler``.
#
# Next, :lesson:`fsdp` begins the part on models too large for one device.
#
# Exercise
# --------
# In the script, every rank calls ``orthogonalize`` on the same gradients. Share that work: each
# gradient is the job of one rank, and all ranks return all the results.

orthogonalize = script.orthogonalize
Transform = Callable[[torch.Tensor], torch.Tensor]


def shared_out(transform: Transform, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
    """Return ``[transform(g) for g in gradients]``, with a share of the calls on each rank."""
    raise NotImplementedError


# %%
# The check uses six gradients of unlike shapes, on two ranks and on three, and counts the calls.


def test_shared_out() -> None:
    torch.manual_seed(0)
    gradients = [torch.randn(4 + n, 16, device=current_device()) for n in range(6)]
    seen = []

    def counted(gradient: torch.Tensor) -> torch.Tensor:
        seen.append(gradient)
        return orthogonalize(gradient)

    results = shared_out(counted, [gradient.clone() for gradient in gradients])
    fair = 6 // dist.get_world_size()
    assert len(seen) == fair, f"this rank orthogonalized {len(seen)} of the 6 gradients, not {fair}"
    assert len(results) == 6, f"this rank has {len(results)} of the 6 results"
    for n, (result, gradient) in enumerate(zip(results, gradients, strict=True)):
        assert torch.allclose(result, orthogonalize(gradient), atol=1e-5), f"result {n} is wrong"


check(test_shared_out)

# %%
# .. dropdown:: Solution
#
#    Compute first and communicate afterwards, or the ranks would take turns instead of working at
#    the same time.
#
#    .. code-block:: python
#
#       def shared_out(transform: Transform, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
#           rank, size = dist.get_rank(), dist.get_world_size()
#           results = [transform(g) if n % size == rank else g for n, g in enumerate(gradients)]
#           for n, result in enumerate(results):
#               dist.broadcast(result, src=n % size)
#           return results
#
# .. dropdown:: A plausible wrong answer
#
#    An all-reduce can stand in for a broadcast only if the other ranks put in zeros. Here they put
#    in the raw gradient.
#
#    .. code-block:: python
#
#       def shared_out(transform: Transform, gradients: list[torch.Tensor]) -> list[torch.Tensor]:
#           rank, size = dist.get_rank(), dist.get_world_size()
#           results = [transform(g) if n % size == rank else g for n, g in enumerate(gradients)]
#           for result in results:
#               dist.all_reduce(result)
#           return results
