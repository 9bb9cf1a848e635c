"""
Training on CIFAR-10, DeepSpeed style
=====================================

A DeepSpeed script has no optimizer, no ``zero_grad`` and no clipping, only a JSON file and three
calls. Where did the rest of the training loop go, and how do you know that it does what you meant?

You will write such a config, rebuild what it stands for in plain PyTorch and check that the two
agree, then train an image classifier on two ranks and score it exactly. Read :lesson:`ddp_basics`
first. :lesson:`batch_size` helps too.

The *engine*, the object that takes over the loop, comes from ``everyrank.cifar``. It has
DeepSpeed's calls and reads its configs, but stands on PyTorch's ``DistributedDataParallel`` (DDP),
so there is nothing more to install.
"""

# %%
# The data
# --------
# CIFAR-10 (Krizhevsky, 2009) has 60,000 colour photographs of 32 by 32 pixels, in ten classes.
# The lesson downloads nothing. If the real images are not on your machine, it uses **generated
# shapes** of the same size and says so on every figure. The published page and the stored notebook
# show the shapes, so their accuracy says nothing about CIFAR-10. To get the real ones, run
# ``python -m everyrank.cifar --download`` once, or see :doc:`/cifar_data` if you have a copy.

import math
import time
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import TensorDataset

from everyrank import check, current_device, figures, launch, record, span
from everyrank.cifar import ConfigError, LeNet, Split, initialize, lesson_data, normalize

data = lesson_data()
source = "Generated shapes, not CIFAR-10" if data.generated else data.name
print(f"{source}: {len(data.train.labels):,} training and {len(data.test.labels):,} test images")

# %%

fig, axes = figures.subplots(4, 10, figsize=(6.4, 3.3))
for label, name in enumerate(data.classes):
    examples = data.train.images[data.train.labels == label]  # uint8, (images, 3, 32, 32)
    axes[0, label].set_title(name, fontsize=8)
    for ax, image in zip(axes[:, label], examples, strict=False):
        ax.imshow(image.permute(1, 2, 0))
        ax.set_axis_off()
fig.suptitle(f"Colour and position vary within a class\n{source}")
figures.show(fig, alt=f"{source}: four small images from each of ten classes, one class a column.")

# %%
# The config
# ----------
# DeepSpeed reads this from a JSON file, or takes it as a dict. It has three batch sizes:
#
# - ``train_batch_size``, the *global batch*: the images behind one update of the weights, over all
#   ranks. This is the one that affects learning.
# - ``train_micro_batch_size_per_gpu``, the *micro-batch*: the images in one forward pass on one
#   rank. This is the one that has to fit in memory.
# - ``gradient_accumulation_steps``, the micro-batches whose gradients a rank adds up before an
#   update.
#
# The first is the product of the other two and the number of ranks, so any two give the third.
# ``initialize`` makes an engine from a config and a model, here ``LeNet``, a small convolutional
# network. Before you run the cell, work out the accumulation steps for two ranks. What would they
# be for four, and for three?

ds_config: dict[str, Any] = {
    "train_batch_size": 64,
    "train_micro_batch_size_per_gpu": 16,
    "optimizer": {
        "type": "Adam",
        "params": {"lr": 3e-3, "betas": [0.8, 0.999], "weight_decay": 3e-7},
    },
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 100}},
    "gradient_clipping": 1.0,
}


def describe(ds_config: dict[str, Any]) -> str:
    try:
        engine, optimizer, _, _ = initialize(model=LeNet(), config=ds_config)
    except ConfigError as error:
        return f"ConfigError: {error}"
    assert all(p.device == current_device() for p in engine.module.parameters())
    return (
        f"rank {dist.get_rank()} on {engine.device}: {engine.gradient_accumulation_steps()} "
        f"micro-batches per update, {type(optimizer).__name__}, first rate {engine.get_lr()[0]}"
    )


print(*launch(describe, ds_config), sep="\n")

# %%
# Two ranks accumulate twice, and four would not need to. Three can't make 64 from micro-batches
# of 16, which is an error. So is a config that gives all three sizes and then moves to another
# number of ranks. This one was written for a single GPU:

print(launch(describe, ds_config | {"gradient_accumulation_steps": 4})[0])

# %%
# So give ``train_batch_size`` and one other size, and leave the third to the engine.
#
# The valid config held two surprises, both DeepSpeed's own rules. ``"Adam"`` means ``AdamW``, with
# its decoupled weight decay, unless ``"adam_w_mode"`` is false. And the first learning rate is
# zero, because ``WarmupLR`` raises it from there: *warm-up* keeps the steps small while Adam's
# estimates rest on few gradients.
#
# ``initialize`` also moved the model to ``engine.device``. Moving each batch there is up to you.
# Under ``torchrun`` it first does the setup of :lesson:`ddp_basics`, which ``launch`` did here.
#
# What the engine stands for
# --------------------------
# Here is the same config, spelled out for one process with no engine.
#
# By default the warm-up is logarithmic: after 10 of its 100 steps, the rate is already
# log 10 / log 100, or half, of the full one. Its clock starts after the first update, so *two*
# updates have a rate of zero.
#
# *Clipping* scales the gradient down whenever its norm exceeds a limit. If the config names none,
# the limit is 1.0 here and in DeepSpeed 0.20, but older releases don't clip at all. Early gradients
# are below 1.0, so this comparison lowers the limit to make clipping count.

STEPS, LIMIT = 8, 0.05
torch.manual_seed(0)
plain = LeNet().double()  # in float64, rounding can't hide a small difference
batches = torch.randperm(len(data.train.labels))[: STEPS * 64].view(STEPS, 64)
images = normalize(data.train.images[batches]).double()  # (STEPS, 64, 3, 32, 32)
labels = data.train.labels[batches]

optimizer = torch.optim.AdamW(plain.parameters(), betas=(0.8, 0.999), weight_decay=3e-7)
for step in range(STEPS):
    optimizer.param_groups[0]["lr"] = 3e-3 * math.log(max(step, 1)) / math.log(100)
    F.cross_entropy(plain(images[step]), labels[step]).backward()
    norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), LIMIT)
    assert LIMIT < norm < ds_config["gradient_clipping"]
    optimizer.step()
    optimizer.zero_grad()

# %%
# With the engine, each batch of 64 becomes four micro-batches, two for each rank, and each gets
# the same three calls. ``engine.backward`` divides the loss by the accumulation steps, and lets
# DDP average gradients between ranks only on the last micro-batch. ``engine.step`` counts
# micro-batches; on the last it clips, updates, advances the schedule and clears the gradients.


def with_engine(config: dict[str, Any], step_every: int = 1) -> tuple[dict[str, torch.Tensor], int]:
    torch.manual_seed(0)
    engine, *_ = initialize(model=LeNet().double(), config=config | {"gradient_clipping": LIMIT})
    size = engine.train_micro_batch_size_per_gpu()
    micro_batches = list(zip(images.view(-1, size, 3, 32, 32), labels.view(-1, size), strict=True))
    for count, (x, y) in enumerate(micro_batches[dist.get_rank() :: dist.get_world_size()], 1):
        loss = F.cross_entropy(engine(x.to(engine.device)), y.to(engine.device))
        engine.backward(loss)
        if count % step_every == 0:
            engine.step()
    return engine.module.state_dict(), engine.global_steps


for rank, (weights, updates) in enumerate(launch(with_engine, ds_config)):
    torch.testing.assert_close(weights, plain.state_dict(), rtol=0, atol=1e-9)
    print(f"rank {rank}: after {updates} updates, the weights equal one plain process's")

# %%
# Plain PyTorch accumulates by calling ``optimizer.step()`` on every second micro-batch, and that
# habit often survives a port to an engine. Keep it, and see what happens.

weights, updates = launch(with_engine, ds_config, 2)[0]
assert updates == STEPS // 2
assert not torch.allclose(weights["0.weight"], plain.state_dict()["0.weight"], atol=1e-4)
print(f"no error, but {updates} updates in place of {STEPS}")

# %%
# The engine counts calls to ``step``, so the two kinds of counting multiply: the global batch is
# silently twice as large and the warm-up takes twice the data. Call ``engine.step()`` after every
# micro-batch.
#
# When the ranks talk
# -------------------
# With micro-batches of 8, each rank runs four backward passes for an update. How many of them need
# the other rank? We record a timeline of the third update, because DDP is still arranging its
# buckets in the first two.


def three_updates() -> None:
    config = ds_config | {"train_micro_batch_size_per_gpu": 8}
    engine, *_ = initialize(model=LeNet(), config=config)
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    for step in range(3):
        x, y = images[step, mine].float().to(engine.device), labels[step, mine].to(engine.device)
        with span(f"update {step + 1}"):
            for i, (x_part, y_part) in enumerate(zip(x.split(8), y.split(8), strict=True), 1):
                with span(f"micro {i}"):
                    engine.backward(F.cross_entropy(engine(x_part), y_part))
                    engine.step()


with record() as timeline:
    launch(three_updates)

gradient_bytes = sum(p.nbytes for p in LeNet().parameters())
for rank in range(2):
    (call,) = timeline.collectives(rank=rank, during="update 3")
    assert (call.name, call.bytes) == ("all_reduce", gradient_bytes)
    assert call in timeline.collectives(rank=rank, during="micro 4")
print(f"one all-reduce of {gradient_bytes:,} bytes in the update, during its last micro-batch")

# %%

figures.show_timeline(
    timeline,
    during="update 3",
    title="Only the last micro-batch of an update communicates",
    alt="Two ranks run four micro-batches each. Only the fourth has an all-reduce.",
)

# %%
# An average of sums is a sum of averages, so one all-reduce at the end does the work of four. The
# engine runs the other micro-batches, forward and backward, inside DDP's ``no_sync()``, where
# gradients only pile up on their own rank (:lesson:`batch_size`). The fourth bar also holds the
# optimizer's step, and any wait for the other rank.
#
# Training
# --------
# Given ``training_data``, ``initialize`` also returns a loader of this rank's micro-batches. Memory
# is no limit for LeNet, so the micro-batch goes up to 32: the same global batch, in fewer passes.
#
# Throughput counts the samples of *all* ranks. An accelerator runs behind the Python that feeds
# it, and reading a number such as ``loss.item()`` waits for it to catch up. So the loop keeps its
# losses on the device, and reads them once an epoch, just before it reads the clock.

EPOCHS = 2


def train(split: Split) -> tuple[LeNet, list[float]]:
    torch.manual_seed(0)
    model = LeNet()
    config = ds_config | {"train_micro_batch_size_per_gpu": 32}
    engine, _, loader, _ = initialize(
        model=model, training_data=TensorDataset(*split), config=config
    )
    history: list[float] = []
    started = time.perf_counter()
    for epoch in range(EPOCHS):
        loader.sampler.set_epoch(epoch)  # without this, every epoch has the same order
        losses = []
        for x, y in loader:
            x, y = x.to(engine.device), y.to(engine.device)
            loss = F.cross_entropy(engine(normalize(x)), y)
            engine.backward(loss)
            engine.step()
            losses.append(loss.detach())
        history += torch.stack(losses).tolist()
        rate = (epoch + 1) * len(split.labels) / (time.perf_counter() - started)
        if dist.get_rank() == 0:
            print(f"epoch {epoch + 1}: {engine.global_steps} updates, {rate:.0f} samples/s so far")
    return model, history


results = launch(train, data.train)
model = results[0][0]
torch.testing.assert_close(model.state_dict(), results[1][0].state_dict(), rtol=0, atol=0)

# %%
# The ranks saw different images, yet end with the same weights, bit for bit. Their losses differ,
# because the engine, like DDP, averages only gradients.

curves = {}
for rank, (_, history) in enumerate(results):
    smooth = torch.tensor(history).unfold(0, 10, 10).mean(dim=1)
    curves[f"rank {rank}"] = (10 * torch.arange(1, len(smooth) + 1), smooth)
figures.show_curves(
    curves | {"guessing": ([0, len(history)], [math.log(10)] * 2)},
    xlabel="updates (each point is the mean of ten)",
    ylabel="cross-entropy (nats)",
    title=f"One model, but each rank has its own loss\n{source}",
    alt=f"{source}: two ranks' losses fall together from the level of guessing.",
)

# %%
# Scoring it exactly
# ------------------
# The loader's ``DistributedSampler`` is the wrong tool for a test set. It repeats images to give
# all ranks equally many, so the accuracy would depend on the number of ranks
# (:lesson:`data_and_evaluation` shows by how much). Instead use the bare model, deal the images out
# in turn, and add up *counts* once at the end.
#
# The counts form a *confusion matrix*, with a row for each true class and a column for each
# predicted one. An odd number of images makes the shares unequal, to put this to the test.


@torch.no_grad()
def count(model: LeNet, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    # float64 again, so that a near tie falls the same way however the images are batched.
    model = model.to(images.device, torch.float64).eval()
    guesses = torch.cat([model(normalize(x).double()).argmax(dim=1) for x in images.split(250)])
    return torch.bincount(labels * 10 + guesses, minlength=100).view(10, 10)


def evaluate(model: LeNet, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    counts = count(model, images[mine].to(current_device()), labels[mine].to(current_device()))
    dist.all_reduce(counts)
    return counts


odd = data.test.images[:301], data.test.labels[:301]
assert torch.equal(launch(evaluate, model, *odd)[0], count(model, *odd))
print(f"on {len(odd[1]):,} images, two ranks and one process count the same")

# %%
# Now the whole test set.

confusion = launch(evaluate, model, *data.test)[0]
accuracy = (confusion.trace() / confusion.sum()).item()
floor = 0.7 if data.generated else 0.45
assert accuracy > floor
print(f"accuracy on all {confusion.sum():,} test images is above {floor:.0%}; guessing gets 10%")

# %%
# The accuracy itself is in the picture. It moves by a few points from one processor to another,
# because hundreds of updates amplify differences in rounding. The diagonal is each class's
# accuracy.

percent = 100 * confusion / confusion.sum(dim=1, keepdim=True)
per_class = percent.diagonal()
hardest = f'{per_class.min():.0f}% for "{data.classes[per_class.argmin()]}"'

fig, ax = figures.subplots(figsize=(5.4, 5.2))
ax.imshow(percent.sqrt(), cmap="Blues", vmin=0, vmax=10)  # the root makes rare errors visible
for row, column in (percent >= 1).nonzero().tolist():
    value = percent[row, column].item()
    color = "white" if value > 35 else "black"
    ax.text(column, row, f"{value:.0f}", ha="center", va="center", color=color, fontsize=9)
ax.set_xticks(range(10), data.classes, rotation=45, ha="right")
ax.set_yticks(range(10), data.classes)
ax.set(xlabel="predicted class (% of the row; blank below 1%)", ylabel="true class")
ax.set_title(f"{accuracy:.0%} right overall, but {hardest}\n{source}")
figures.show(fig, alt=f"{source}: a confusion matrix with a dark diagonal and paler cells off it.")

# %%
# One accuracy hides which classes are hard. Look for the darkest cells off the diagonal, then find
# those classes in the first figure: the model confuses what looks alike.
#
# On real accelerators
# --------------------
# The code is the same, but the balance is not. LeNet is so small that a GPU would spend most of its
# time waiting for Python and for the averaging of gradients, and a second one may not help. The
# throughput above describes only the machine that ran the lesson. With a larger model, make the
# micro-batch as large as memory allows and keep ``train_batch_size`` fixed: the engine adjusts the
# accumulation, and the updates stay the same, provided that no layer mixes the images of a batch as
# BatchNorm does.
#
# Takeaways
# ---------
# - A config stands for an ordinary loop. Check it against that loop for a few steps, because the
#   defaults are those of DeepSpeed 0.20: decoupled weight decay, a logarithmic warm-up, and
#   clipping at 1.0 even if you don't ask.
# - Give ``train_batch_size`` and one other size. Call ``engine.step()`` after every micro-batch.
# - Accumulation communicates once an update, however many micro-batches it has.
# - ``initialize`` binds the device and moves the model. You move the batches.
# - Evaluate without padding, and reduce counts, not averages.
#
# ``python -m everyrank.cifar`` is this lesson as a command, with a progress bar and a JSON report:
# see :doc:`/cifar`. Next, :lesson:`mixed_precision` opens up the config's 16-bit formats.
#
# Exercise
# --------
# Do the engine's accumulation yourself, with plain DDP. Given this rank's micro-batches, all of one
# size, leave in ``.grad`` the gradient of the mean cross-entropy over all ranks' images. Let the
# ranks communicate only once: ``with ddp.no_sync():`` is the tool.

MicroBatches = list[tuple[torch.Tensor, torch.Tensor]]


def accumulate(ddp: DistributedDataParallel, micro_batches: MicroBatches) -> None:
    raise NotImplementedError


# %%
# The check deals six micro-batches to two ranks, and then to three, and compares with one pass over
# them all. It counts all-reduces with a *communication hook*, a function that DDP calls to average
# its gradients.

from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook


def counted(calls: list[int], bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    calls.append(bucket.index())
    return allreduce_hook(dist.group.WORLD, bucket)


def test_accumulate() -> None:
    torch.manual_seed(0)
    whole, replica = (LeNet().to(current_device(), torch.float64) for _ in range(2))
    replica.load_state_dict(whole.state_dict())
    x, y = images[0, :48].to(current_device()), labels[0, :48].to(current_device())
    F.cross_entropy(whole(x), y).backward()

    calls: list[int] = []
    ddp = DistributedDataParallel(replica)
    ddp.register_comm_hook(calls, counted)
    micro_batches = list(zip(x.split(8), y.split(8), strict=True))
    accumulate(ddp, micro_batches[dist.get_rank() :: dist.get_world_size()])
    assert len(calls) == 1, f"DDP averaged the gradients {len(calls)} times, not once"
    for got, expected in zip(replica.parameters(), whole.parameters(), strict=True):
        assert torch.allclose(got.grad, expected.grad), (
            f"the gradient is not one process's: its norm is {got.grad.norm():.3g}, "
            f"against {expected.grad.norm():.3g}"
        )


check(test_accumulate)

# %%
# .. dropdown:: Solution
#
#    DDP divides by the number of ranks. Dividing by the number of micro-batches is up to you.
#
#    .. code-block:: python
#
#       def accumulate(ddp: DistributedDataParallel, micro_batches: MicroBatches) -> None:
#           def backward(x: torch.Tensor, y: torch.Tensor) -> None:
#               (F.cross_entropy(ddp(x), y) / len(micro_batches)).backward()
#
#           with ddp.no_sync():
#               for x, y in micro_batches[:-1]:
#                   backward(x, y)
#           backward(*micro_batches[-1])
#
# .. dropdown:: A plausible wrong answer
#
#    The all-reduce happens in ``backward()``, but DDP decides on it in the forward pass. This gives
#    the right gradient and saves nothing.
#
#    .. code-block:: python
#
#       def accumulate(ddp: DistributedDataParallel, micro_batches: MicroBatches) -> None:
#           for count, (x, y) in enumerate(micro_batches, 1):
#               loss = F.cross_entropy(ddp(x), y) / len(micro_batches)
#               if count < len(micro_batches):
#                   with ddp.no_sync():
#                       loss.backward()
#               else:
#                   loss.backward()
