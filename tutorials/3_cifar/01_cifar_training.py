"""
Training on CIFAR-10, DeepSpeed style
=====================================

A DeepSpeed script has no optimizer, no ``zero_grad`` and no clipping, only a JSON file and three
calls. Where did the rest of the training loop go, and how do you know that it does what you meant?

You will run such a script, rebuild what its config stands for in plain PyTorch and check that the
two agree, then score an image classifier exactly. Read :lesson:`ddp_basics` first.
"""

# %%
# The script and its config
# -------------------------
# CIFAR-10 (Krizhevsky, 2009) has 60,000 colour photographs of 32 by 32 pixels, in ten classes. This
# script trains LeNet, a small convolutional network, to name them. ``deepspeed.initialize`` wraps
# the model in an *engine*, which takes over the loop. What is left of it is three calls in
# ``train``: ``engine(x)``, ``engine.backward(loss)`` and ``engine.step()``.

from everyrank import examples

examples.show("cifar_deepspeed.py")

# %%
# All that the loop leaves unsaid is in the config.

examples.show("cifar_deepspeed.json")

# %%
# ``initialize`` moves the model to ``engine.device``, and returns a loader of this rank's share of
# the data. Moving each batch is up to you. The images come from ``cifar_data.py``, through
# torchvision's transforms: from ``ImageFolder`` if ``--data`` names a folder for each class, and
# otherwise from ``CIFAR10``. If there are none, it downloads them.
#
# The ``cifar`` :ref:`extra <extras>` installs DeepSpeed and torchvision. Where DeepSpeed is
# missing, as on Windows, or doesn't know your device, **the same file runs on the course's own
# engine**. That has DeepSpeed's calls and reads its configs, but stands on PyTorch's
# ``DistributedDataParallel`` (DDP).
#
# Running it
# ----------
# The next cell downloads CIFAR-10, once, and shares it with the script. If you have a copy, see
# :doc:`/cifar_data`. Offline it takes **generated shapes** of the same size, and says so. So do the
# course's tests, which made this page's live outputs: those say nothing about CIFAR-10.

from importlib.util import find_spec

from everyrank.cifar import lesson_data

data = lesson_data(share=True)
source = "Generated shapes, not CIFAR-10" if data.generated else data.name
print(f"{source}: {len(data.train.labels):,} training and {len(data.test.labels):,} test images")
if not (find_spec("deepspeed") or data.generated):
    print("DeepSpeed is not installed, so the script will run on the course's engine.")

# %%
# These are the script's first 40 updates. In a terminal, leave out the last two flags for all five
# epochs.

output = examples.show_run(
    "torchrun --standalone --nproc-per-node 2 cifar_deepspeed.py --max-steps 40 --log-interval 10"
)

# %%
# A whole run, on photographs
# ---------------------------
# Five epochs take minutes on a CPU, so this run was recorded.

examples.show("cifar_deepspeed.txt")

# %%

import re

from everyrank import figures

recorded = examples.path("cifar_deepspeed.txt").read_text(encoding="utf-8")
steps = [int(step) for step in re.findall(r"(?m)^step (\d+)", recorded)]
figures.show_curves(
    {"mean of both ranks": (steps, examples.losses(recorded))},
    xlabel=f"updates (each point is the mean of {steps[0]})",
    ylabel="cross-entropy (nats)",
    title="The loss falls fast, and then slowly\nCIFAR-10 (JPEG copy), recorded on DeepSpeed",
    alt="CIFAR-10 (JPEG copy): the training loss falls steeply at first, and then flattens.",
)

# %%

by_class = {name: float(p) for name, p in re.findall(r"(?m)^ +(\w+) ([\d.]+)%$", recorded)}
ranked = sorted(by_class, key=by_class.get, reverse=True)
figures.show_bars(
    {name: by_class[name] for name in ranked},
    xlabel="test images named correctly (%)",
    label="{:.0f}%",
    title="One accuracy hides which classes are hard\nCIFAR-10 (JPEG copy), recorded on DeepSpeed",
    alt=f"CIFAR-10 (JPEG copy): accuracy by class, best for {ranked[0]}, worst for {ranked[-1]}.",
)

# %%
# The rest of the lesson works on the images that it loaded above.

fig, axes = figures.subplots(4, 10, figsize=(6.4, 3.3))
for label, name in enumerate(data.classes):
    pictures = data.train.images[data.train.labels == label]  # uint8, (images, 3, 32, 32)
    axes[0, label].set_title(name, fontsize=8)
    for ax, image in zip(axes[:, label], pictures, strict=False):
        ax.imshow(image.permute(1, 2, 0))
        ax.set_axis_off()
fig.suptitle(f"Colour and position vary within a class\n{source}")
figures.show(fig, alt=f"{source}: four small images from each of ten classes, one class a column.")

# %%
# What the config stands for
# --------------------------
# Here are the script's first 40 updates in one process, with no engine. Three of DeepSpeed's rules
# are easy to miss.
#
# - ``"Adam"`` means ``AdamW``, with its decoupled weight decay, unless ``"adam_w_mode"`` is false.
#   (``"torch_adam"`` asks for PyTorch's code. DeepSpeed would otherwise compile its own.)
# - *Warm-up* keeps the steps small while Adam's estimates rest on few gradients. By default it is
#   logarithmic: after 10 of its 100 steps, the rate is already log 10 / log 100, or half, of the
#   full one. Its clock starts after the first update, so *two* updates have a rate of zero.
# - *Clipping* scales the gradient down whenever its norm exceeds a limit. If the config names none,
#   the limit is 1.0 in DeepSpeed 0.20, but older releases don't clip at all.

import json
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import DistributedSampler, Subset, default_collate

script = examples.load("cifar_deepspeed.py")
make_model = script.make_model
ds_config = json.loads(examples.path("cifar_deepspeed.json").read_text(encoding="utf-8"))
train_set, test_set = data.with_transform(examples.load("cifar_data.py").scale)

order = list(DistributedSampler(train_set, num_replicas=1, rank=0))  # as in the first epoch
images, labels = default_collate([train_set[index] for index in order[: 40 * 64]])
images, labels = images.double().view(40, 64, 3, 32, 32), labels.view(40, 64)


def plain_loop(updates: int, limit: float) -> tuple[torch.nn.Module, torch.Tensor]:
    model, losses = make_model().double(), torch.zeros(updates)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.8, 0.999), weight_decay=3e-7)
    for step in range(updates):
        optimizer.param_groups[0]["lr"] = 3e-3 * math.log(max(step, 1)) / math.log(100)
        loss = F.cross_entropy(model(images[step]), labels[step])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), limit)
        optimizer.step()
        optimizer.zero_grad()
        losses[step] = loss.item()
    return model, losses


means = plain_loop(40, limit=1.0)[1].view(4, 10).mean(dim=1)
torch.testing.assert_close(torch.tensor(examples.losses(output)), means, rtol=0.01, atol=0)
print("one plain process has the script's losses, to within 1%")

# %%
# Three batch sizes
# -----------------
# The plain loop took 64 images at once. The engine knows three sizes:
#
# - ``train_batch_size``, the *global batch*: the images behind one update of the weights, over all
#   ranks. This is the one that affects learning.
# - ``train_micro_batch_size_per_gpu``, the *micro-batch*: the images in one forward pass on one
#   rank. This is the one that has to fit in memory.
# - ``gradient_accumulation_steps``, the micro-batches whose gradients a rank adds up before an
#   update.
#
# The first is the product of the other two and the number of ranks, so any two give the third. Our
# two ranks accumulate twice, and four would not need to. Three can't make 64 from micro-batches of
# 16, which is an error. So is a config that gives all three sizes and then moves to another number
# of ranks, like this one for a single GPU. (From here on we use the course's engine, on ranks that
# ``launch`` starts, because importing DeepSpeed takes seconds.)

import torch.distributed as dist

from everyrank import check, current_device, launch
from everyrank.cifar import ConfigError, initialize


def accumulation(config: dict[str, Any]) -> str:
    try:
        engine, *_ = initialize(model=make_model(), config=config)
    except ConfigError as error:
        return f"ConfigError: {error}"
    return f"{engine.gradient_accumulation_steps()} micro-batches for an update"


print(launch(accumulation, ds_config)[0])
print(launch(accumulation, ds_config | {"gradient_accumulation_steps": 4})[0])

# %%
# So give ``train_batch_size`` and one other size, and leave the third to the engine.
#
# ``engine.backward`` divides the loss by the accumulation steps. It averages gradients between
# ranks only on an update's last micro-batch, since an average of sums is a sum of averages
# (:lesson:`batch_size`). ``engine.step`` counts micro-batches, and on the last it clips, updates,
# advances the schedule and clears the gradients.
#
# Close losses are weak evidence for all that. Weights in float64 are strong evidence, because there
# rounding can't hide a small difference. Early gradients have norms below 1.0, so we lower the
# limit to make clipping count.

STEPS, LIMIT = 8, 0.05
xs, ys = images[:STEPS].clone().view(-1, 16, 3, 32, 32), labels[:STEPS].view(-1, 16)


def with_engine(step_every: int = 1) -> tuple[dict[str, torch.Tensor], int]:
    config = ds_config | {"gradient_clipping": LIMIT}
    engine, *_ = initialize(model=make_model().double(), config=config)
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    for count, (x, y) in enumerate(zip(xs[mine], ys[mine], strict=True), 1):
        engine.backward(F.cross_entropy(engine(x.to(engine.device)), y.to(engine.device)))
        if count % step_every == 0:
            engine.step()
    return engine.module.state_dict(), engine.global_steps


clipped, unclipped = (plain_loop(STEPS, limit)[0].state_dict() for limit in (LIMIT, math.inf))
assert not torch.allclose(clipped["0.weight"], unclipped["0.weight"], rtol=0, atol=1e-6)
for rank, (weights, updates) in enumerate(launch(with_engine)):
    torch.testing.assert_close(weights, clipped, rtol=0, atol=1e-9)
    print(f"rank {rank}: after {updates} updates, the weights equal one plain process's")

# %%
# The usual mistake
# -----------------
# Plain PyTorch accumulates by calling ``optimizer.step()`` on every second micro-batch, and that
# habit often survives a port to an engine. Keep it, and see what happens.

weights, updates = launch(with_engine, 2)[0]
assert updates == STEPS // 2
assert not torch.allclose(weights["0.weight"], clipped["0.weight"], atol=1e-4)
print(f"no error, but {updates} updates in place of {STEPS}")

# %%
# The engine counts calls to ``step``, so the two kinds of counting multiply: the global batch is
# silently twice as large and the warm-up takes twice the data. Call ``engine.step()`` after every
# micro-batch.
#
# Train, and score it exactly
# ---------------------------
# Now two epochs of the script's ``train``. Memory is no limit for LeNet, so the micro-batch goes up
# to 32: the same global batch, in fewer passes.


def two_epochs() -> tuple[torch.nn.Module, torch.Tensor]:
    config = ds_config | {"train_micro_batch_size_per_gpu": 32}
    engine, _, loader, _ = initialize(model=make_model(), training_data=train_set, config=config)
    losses = script.train(engine, loader, epochs=2)
    return engine.module, losses


(model, losses), (other_model, other_losses) = launch(two_epochs)
torch.testing.assert_close(model.state_dict(), other_model.state_dict(), rtol=0, atol=0)
assert not torch.allclose(losses, other_losses)
print(f"after {len(losses):,} updates: the same weights on both ranks, from different losses")

# %%
# The engine, like DDP, averages only gradients, so the script averages the loss before it prints.
#
# The loader's ``DistributedSampler`` is the wrong tool for a test set. It repeats images to give
# all ranks equally many, so the accuracy would depend on the number of ranks
# (:lesson:`data_and_evaluation` shows by how much). The script's ``evaluate`` deals the images out
# in turn, and adds up *counts* once at the end. They form a *confusion matrix*, with a row for each
# true class and a column for each predicted one. An odd number of images makes the shares unequal,
# to put this to the test.


def score(images: Any) -> torch.Tensor:
    # In float64, so that a near tie falls the same way however the images are batched.
    return script.evaluate(model.to(current_device(), torch.float64), images, torch.float64)


odd = Subset(test_set, range(301))
x, y = default_collate([odd[index] for index in range(len(odd))])
alone = torch.bincount(10 * y + model.double()(x.double()).argmax(dim=1), minlength=100)
assert torch.equal(launch(score, odd)[0].flatten(), alone)
print(f"on {len(odd)} images, two ranks and one process count the same")

confusion = launch(score, test_set)[0]
accuracy = (confusion.trace() / confusion.sum()).item()
floor = 0.7 if data.generated else 0.45
assert accuracy > floor
print(f"accuracy on all {confusion.sum():,} test images is above {floor:.0%}; guessing gets 10%")

# %%
# The accuracy itself is in the picture. It moves by a few points from one processor to another,
# because hundreds of updates amplify differences in rounding.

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
# The diagonal is each class's accuracy. Look for the darkest cells off it, then find those classes
# among the pictures above: the model confuses what looks alike.
#
# On real accelerators
# --------------------
# The code is the same, but the balance is not. LeNet is so small that a GPU would spend most of its
# time waiting for Python and for the averaging of gradients, and a second one may not help. An
# accelerator runs behind the Python that feeds it, and reading a number such as ``loss.item()``
# waits for it to catch up. So the script keeps its losses on the device until it prints one.
#
# With a larger model, make the micro-batch as large as memory allows and keep ``train_batch_size``
# fixed: the engine adjusts the accumulation, and the updates stay the same, provided that no layer
# mixes the images of a batch as BatchNorm does. Then turn on ``"bf16"``, which the next lesson,
# :lesson:`mixed_precision`, opens up. :doc:`The course's trainer </cifar>` adds checkpoints, a
# progress bar and a report to this script.
#
# Exercise
# --------
# Do the engine's accumulation yourself, with plain DDP. Given this rank's micro-batches, all of one
# size, leave in ``.grad`` the gradient of the mean cross-entropy over all ranks' images. Let the
# ranks communicate only once: ``with ddp.no_sync():`` is the tool.

from torch.nn.parallel import DistributedDataParallel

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
    whole, replica = (make_model().to(current_device(), torch.float64) for _ in range(2))
    x, y = xs[:3].flatten(0, 1).to(current_device()), ys[:3].flatten().to(current_device())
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
