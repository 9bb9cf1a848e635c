"""
The real DeepSpeed
==================

You have inherited a DeepSpeed config, or you are wondering whether to adopt one. What does each key
make the library do, and would PyTorch alone train the same model?

You will run one config on DeepSpeed itself at every ZeRO stage, translate it into PyTorch's own
classes, and check both against one plain process. Then you will meet two mistakes that DeepSpeed
lets pass without a word. Read :lesson:`cifar_training` and :lesson:`zero_from_scratch` first.

This lesson needs the DeepSpeed library, but no GPU and no compiler.
"""

# %%
# One digit
# ---------
# DeepSpeed is an optional part of the course, so the lesson looks for it first. Install it into the
# environment that has PyTorch:
#
# .. code-block:: bash
#
#    python -m pip install "deepspeed>=0.20.3,<0.21"

import importlib.util
import sys

installed = importlib.util.find_spec("deepspeed")
if installed is None and sys.platform == "win32":
    raise SystemExit("On Windows pip has to compile DeepSpeed, so run this lesson under WSL.")
if installed is None:
    raise SystemExit(
        'This lesson needs DeepSpeed. Install it: python -m pip install "deepspeed>=0.20.3,<0.21"'
    )

# %%
# The script is that of :lesson:`cifar_training`, unchanged. One line of its config shards the
# optimizer's state, the gradients and the weights. (At stage 3 DeepSpeed leaves small tensors
# whole, and all of ours are small, so that line also lowers the threshold to zero.)

from everyrank import cifar, examples

examples.show("cifar_stage3.json", since="cifar_deepspeed.json")

# %%
# As in that lesson, the images are CIFAR-10's, or generated shapes if you are offline.

data = cifar.lesson_data(share=True)
source = "Generated shapes, not CIFAR-10" if data.generated else data.name

# %%

output = examples.show_run(
    "torchrun --standalone --nproc-per-node 2 cifar_deepspeed.py "
    "--deepspeed_config cifar_stage3.json --max-steps 40 --log-interval 10"
)

# %%
# Sharding should not change what is learned. Here is the script's loop at stage 0, where each rank
# holds everything, on the course's own engine.

import torch

from everyrank import launch

script = examples.load("cifar_deepspeed.py")
train_set, _ = data.with_transform(examples.load("cifar_data.py").scale)


def unsharded() -> torch.Tensor:
    model, config = script.make_model(), examples.path("cifar_deepspeed.json")
    engine, _, loader, _ = cifar.initialize(model=model, training_data=train_set, config=config)
    return script.train(engine, loader, epochs=1, max_steps=40).view(4, -1).mean(dim=1)


means = torch.stack(launch(unsharded)).mean(dim=0)
torch.testing.assert_close(torch.tensor(examples.losses(output)), means, rtol=0.01, atol=0)
print("stage 0 has the same losses, to within 1%")

# %%
# ReLU and max-pooling amplify rounding, so a stricter test needs another model.
#
# One config
# ----------
# This config turns on four things that two implementations could disagree about: accumulation,
# clipping, weight decay and a warm-up. ``"torch_adam"`` makes DeepSpeed use PyTorch's Adam, where
# it would otherwise compile its own.

import contextlib
import io
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from everyrank import check, current_device, figures

STEPS, BATCH, ACCUMULATION = 20, 64, 2
RATE, WARMUP, DECAY, LIMIT = 1e-2, 5, 0.1, 0.2


def ds_config(stage: int) -> dict[str, Any]:
    return {
        "train_batch_size": BATCH,
        "gradient_accumulation_steps": ACCUMULATION,
        "gradient_clipping": LIMIT,
        "optimizer": {"type": "AdamW", "params": {"weight_decay": DECAY, "torch_adam": True}},
        "scheduler": {
            "type": "WarmupLR",
            "params": {"warmup_max_lr": RATE, "warmup_num_steps": WARMUP, "warmup_type": "linear"},
        },
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
    }


# %%
# The task is to memorise two batches of images, shrunk to 8 by 8 pixels. The model is small and
# smooth, so that differences in rounding stay small enough for a real one to show. One plain
# process gives the reference. DeepSpeed's warm-up starts its clock after the first update.

torch.manual_seed(0)
batches = torch.randperm(len(data.train.labels))[: 2 * BATCH].repeat(STEPS // 2)
inputs = F.avg_pool2d(cifar.normalize(data.train.images[batches]), 4).reshape(STEPS, BATCH, 192)
labels = data.train.labels[batches].view(STEPS, BATCH)


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(192, 65), nn.Tanh(), nn.Linear(65, 10))


def warm_up(updates: int) -> float:
    return min(1, max(0, updates - 1) / WARMUP)


plain, reference = make_model(), torch.zeros(STEPS)
optimizer = torch.optim.AdamW(plain.parameters(), weight_decay=DECAY)
for step in range(STEPS):
    optimizer.param_groups[0]["lr"] = RATE * warm_up(step)
    loss = F.cross_entropy(plain(inputs[step]), labels[step])
    loss.backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), LIMIT)
    assert norm > LIMIT
    optimizer.step()
    optimizer.zero_grad()
    reference[step] = loss.item()
print(f"one process: {STEPS} updates, every one of them clipped")

# %%
# On DeepSpeed
# ------------
# The loop is the three calls of :lesson:`cifar_training`. It works with any engine, and returns
# each update's loss, averaged over the ranks.


def my_micro_batches(step: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    x, y = inputs[step, mine].to(current_device()), labels[step, mine].to(current_device())
    return zip(x.chunk(ACCUMULATION), y.chunk(ACCUMULATION), strict=True)


def drive(engine: Any) -> torch.Tensor:
    losses = torch.zeros(STEPS, device=current_device())
    for step in range(STEPS):
        for x, y in my_micro_batches(step):
            loss = F.cross_entropy(engine(x), y)
            engine.backward(loss)
            engine.step()
            losses[step] += loss.detach() / ACCUMULATION
    dist.all_reduce(losses)
    return losses / dist.get_world_size()


# %%
# ``deepspeed.initialize`` takes the model and the config, and joins the process group that
# ``launch`` has made. Three settings come first, as in the script. Two keep DeepSpeed on this
# rank's device, whose index it takes from ``LOCAL_RANK``. The third switches off an all-reduce for
# CPUs that it would have to compile.


def on_deepspeed(config: dict[str, Any]) -> dict[str, Any]:
    os.environ["DS_ACCELERATOR"] = current_device().type
    if current_device().type != "cpu":
        os.environ["LOCAL_RANK"] = str(current_device().index)  # They differ if ranks share one.
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model = make_model()
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    result: dict[str, Any] = {"losses": drive(engine), "limit": engine.gradient_clipping()}
    result["state_dict"] = {name: p.clone() for name, p in model.state_dict().items()}
    if engine.zero_optimization_stage() == 3:
        result["shards"] = {name: p.ds_tensor.clone() for name, p in model.named_parameters()}
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        result["gathered"] = {name: p.clone() for name, p in model.state_dict().items()}
    return result


# %%
# DeepSpeed has a module for each type of device that it supports. On any other, its runs go on the
# CPU.

device_type = launch(current_device)[0].type
modules = Path(str(installed.origin)).with_name("accelerator")
if not (modules / f"{device_type}_accelerator.py").exists():
    print(f"DeepSpeed runs on the CPU, because it doesn't support {device_type} devices.")
    device_type = "cpu"

# %%
# Importing DeepSpeed takes seconds, so one launch runs all our configs: the four stages, and one
# with a typing error. Predict what DeepSpeed does about that one.

misspelt = ds_config(0)
misspelt["gradient_cliping"] = misspelt.pop("gradient_clipping")


def all_on_deepspeed() -> list[dict[str, Any]]:
    # It logs a great deal, and calls PyTorch by names that are deprecated.
    with contextlib.redirect_stdout(io.StringIO()) as log, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        results = [on_deepspeed(config) for config in [*map(ds_config, range(4)), misspelt]]
    assert "cliping" not in log.getvalue()
    return results


def compare(name: str, losses: torch.Tensor) -> None:
    torch.testing.assert_close(losses, reference, rtol=0, atol=1e-5)
    print(f"{name}: every loss is within 0.00001 of one process's")


by_rank = launch(all_on_deepspeed, device=device_type)
*stages, with_typo = by_rank[0]
for stage, result in enumerate(stages):
    compare(f"DeepSpeed, stage {stage}", result["losses"])

# %%
# The same config in PyTorch
# --------------------------
# The stage changes where tensors live, and nothing about what is learned. So PyTorch can follow the
# config too, key by key.
#
# - **Accumulation**: divide each loss by the number of steps, and update after that many.
# - **Clipping, optimizer and scheduler**: ``clip_grad_norm_``, ``AdamW`` and ``LambdaLR``.
# - **Stage 0**: ``DistributedDataParallel`` (DDP).
# - **Stage 1**: DDP with ``ZeroRedundancyOptimizer``, which gives each rank whole tensors.
# - **Stage 2**: ``fully_shard`` with ``reshard_after_forward=False``. It also shards the weights
#   between updates, which DeepSpeed doesn't.
# - **Stage 3**: ``fully_shard``.
# - **bf16 and fp16**: ``torch.autocast`` or ``MixedPrecisionPolicy``, and for float16 a
#   ``GradScaler``. These round in other places than DeepSpeed, so losses agree only roughly.
# - **Offloading**: ``CPUOffloadPolicy``, which moves both the parameters and the optimizer, and
#   never to a disk.
#
# :doc:`/cifar_config` lists the other keys. Here is our config with no engine at all.

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel


def wrap(stage: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    layers = make_model().to(current_device())
    options = {"lr": RATE, "weight_decay": DECAY}
    if stage >= 2:
        mesh = init_device_mesh(current_device().type, (dist.get_world_size(),))
        for part in (layers[0], layers[2], layers):
            fully_shard(part, mesh=mesh, reshard_after_forward=stage == 3)
    model = layers if stage >= 2 else DistributedDataParallel(layers)
    if stage == 1:
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **options)
    return model, torch.optim.AdamW(model.parameters(), **options)


def on_pytorch(stage: int) -> torch.Tensor:
    model, optimizer = wrap(stage)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, warm_up)
    losses = torch.zeros(STEPS, device=current_device())
    for step in range(STEPS):
        for x, y in my_micro_batches(step):
            loss = F.cross_entropy(model(x), y) / ACCUMULATION
            loss.backward()
            losses[step] += loss.detach()
        nn.utils.clip_grad_norm_(model.parameters(), LIMIT)  # the whole norm, even of shards
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    dist.all_reduce(losses)
    return losses / dist.get_world_size()


by_hand = launch(lambda: [on_pytorch(stage) for stage in range(4)])[0]
for stage, losses in enumerate(by_hand):
    compare(f"PyTorch, stage {stage}", losses)

# %%
# For brevity this loop averages gradients after every micro-batch, which only stages 2 and 3 need
# to do. The course's own engine, called ``"torch"``, makes the same translation from the config
# itself, and at stages 0 and 1 averages once an update. It also says which keys it has no use for.


def on_torch_engine(config: dict[str, Any]) -> torch.Tensor:
    engine, *_ = cifar.initialize(model=make_model(), config=config, engine="torch")
    return drive(engine)


compare("the torch engine, stage 3", launch(on_torch_engine, ds_config(3))[0])

# %%
# A misspelt key
# --------------
# The run with ``"gradient_cliping"`` finished, and DeepSpeed's log never mentioned the key. It does
# check the keys inside ``"zero_optimization"``, but at the top level it reads those it knows and
# ignores the rest. The limit fell back to its default, which in older releases is not to clip.

assert with_typo["limit"] != LIMIT
assert (with_typo["losses"] - reference).abs().max() > 1e-4
print(f"no error, but DeepSpeed clipped at {with_typo['limit']} in place of {LIMIT}")

# %%

figures.show_curves(
    {
        "one process": reference,
        "DeepSpeed, stage 3": stages[3]["losses"],
        "DeepSpeed, key misspelt": with_typo["losses"],
    },
    reference="one process",
    xticks=range(0, STEPS, 5),
    xlabel="update",
    ylabel="cross-entropy (nats)",
    title=f"The wrong run's loss curve looks right too\n{source}",
    alt=f"{source}: three loss curves fall alike. That of stage 3 lies on one process's.",
)

# %%
# Nobody would suspect that curve by itself, yet it failed the comparison that all the others
# passed. So test a config, or a port, with a few updates in float32 against a plain loop. You can
# also ask the engine what it understood, as ``engine.gradient_clipping()`` does, or pass the config
# through a reader that knows every key:


def complaint(config: dict[str, Any]) -> str:
    try:
        cifar.initialize(model=make_model(), config=config)
    except cifar.ConfigError as error:
        return str(error)
    return "accepted"


message = launch(complaint, misspelt)[0]
assert "gradient_clipping" in message
print(message)

# %%
# A model with nothing in it
# --------------------------
# ``torch.save(model.state_dict(), path)`` has worked at stages 0 to 2. See what it would save after
# you change one digit of the config.

for stage, result in enumerate(stages):
    saved = sum(tensor.numel() for tensor in result["state_dict"].values())
    print(f"stage {stage}: the state_dict has {len(result['state_dict'])} keys, {saved:,} numbers")
    torch.testing.assert_close(result["gathered"], dict(plain.state_dict()), rtol=0, atol=1e-4)
assert all(tensor.numel() == 0 for tensor in stages[3]["state_dict"].values())
print("inside GatheredParameters, every stage has the weights of one process")

# %%
# At stage 3 DeepSpeed empties each parameter and keeps this rank's shard beside it, in
# ``parameter.ds_tensor``. Saving raises nothing, and you find out when you load. Read the weights
# inside ``deepspeed.zero.GatheredParameters``, as ``on_deepspeed`` did, or use
# ``engine.save_checkpoint``. Both communicate, so *every* rank must call them: under
# ``if rank == 0`` they hang. PyTorch's ``fully_shard`` differs here. Its parameters keep their full
# shape and know that they are shards, and ``full_tensor()`` gathers one.
#
# On real accelerators
# --------------------
# Equal losses say nothing about speed or memory, and this run measures neither. On GPUs you would
# drop ``"torch_adam"`` to get DeepSpeed's fused kernel (it needs a compiler), leave the threshold
# for small tensors alone, and tune keys such as ``"reduce_bucket_size"`` and ``"overlap_comm"``,
# which decide when bytes move and not what is computed. Save a config as ``config.json``, and
# compare the two engines on your own hardware with :doc:`the course's trainer </cifar>`:
#
# .. code-block:: bash
#
#    python -m everyrank.cifar --download --deepspeed_config config.json --engine deepspeed
#    python -m everyrank.cifar --download --deepspeed_config config.json --engine torch
#
# Next, :lesson:`fast_cifar` turns from memory to speed.
#
# Exercise
# --------
# Do the work of ``GatheredParameters`` for one tensor. DeepSpeed flattens a parameter, pads it so
# that the ranks divide its length, and gives rank ``r`` piece ``r``. Given this rank's piece and
# the parameter's shape, return the whole parameter on every rank.


def gather_parameter(shard: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    raise NotImplementedError


# %%
# On two ranks the check uses the real shards from the run at stage 3. On three it cuts its own.


def test_gather_parameter() -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for name, wanted in stages[3]["gathered"].items():
        if ranks == len(by_rank):
            shard = by_rank[rank][3]["shards"][name]
        else:
            shard = F.pad(wanted.flatten(), (0, -wanted.numel() % ranks)).chunk(ranks)[rank]
        got = gather_parameter(shard.to(current_device()), wanted.shape).cpu()
        assert got.shape == wanted.shape, f"{name} is {list(got.shape)}, not {list(wanted.shape)}"
        assert torch.equal(got, wanted), f"{name} has the right shape, but not DeepSpeed's values"


check(test_gather_parameter)

# %%
# .. dropdown:: Solution
#
#    The padding is at the end, so cut there before you restore the shape.
#
#    .. code-block:: python
#
#       def gather_parameter(shard: torch.Tensor, shape: torch.Size) -> torch.Tensor:
#           flat = shard.new_empty(len(shard) * dist.get_world_size())
#           dist.all_gather_single(flat, shard)
#           return flat[: shape.numel()].view(shape)
#
# .. dropdown:: A plausible wrong answer
#
#    This works until the number of ranks doesn't divide a tensor's size, and then keeps the
#    padding.
#
#    .. code-block:: python
#
#       def gather_parameter(shard: torch.Tensor, shape: torch.Size) -> torch.Tensor:
#           flat = shard.new_empty(len(shard) * dist.get_world_size())
#           dist.all_gather_single(flat, shard)
#           return flat.view(-1, *shape[1:])
