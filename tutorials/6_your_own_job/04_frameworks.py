"""
Accelerate, the Trainer and Lightning
=====================================

Your project trains with a framework, and never mentions ``torch.distributed``. What does the
framework do on your behalf, and is it still the training that you think it is?

Underneath, it is PyTorch's :lesson:`DDP <ddp_basics>` or :lesson:`FSDP <fsdp>`. You will shard a
model with Lightning, and get the losses of one device. Then you will train another with Accelerate,
the Hugging Face Trainer and Lightning, get one process's weights from each, count the messages that
each really sends, and see which defaults break the agreement.
"""

# %%
# A whole script
# --------------
# The frameworks are an optional part of the course, so the lesson looks for them first.

from importlib.util import find_spec

if not all(map(find_spec, ["accelerate", "lightning", "transformers"])):
    raise SystemExit(
        "This lesson needs three frameworks. Install them: "
        'python -m pip install "accelerate>=1.16" "lightning>=2.6" "transformers>=5.27"'
    )

# %%
# This is the course's FSDP script in Lightning. The loop, the sampler and the moves to the device
# are gone. ``ModelParallelStrategy`` arranges the job's processes, the *ranks*, in a mesh, and
# calls ``configure_model``, where the sharding is still PyTorch's own ``fully_shard``. Give the
# strategy both sizes: by default it would spend a machine's ranks on tensor parallelism.

from everyrank import examples

examples.show("ladder/fsdp_lightning.py")

# %%
# You start a framework's script as you would any other. It finds its rank in the variables that
# ``torchrun`` sets, and uses the ranks' connection if there is one already.

output = examples.show_run("torchrun --standalone --nproc-per-node 2 fsdp_lightning.py")
assert examples.losses(output) == examples.one_device_losses()

size = sum(p.numel() for p in examples.load("ladder/model.py").Transformer().parameters())
assert f"holds {size // 2:,} of the {size:,} weights" in output

# %%
# Those are the losses of one device, from ranks that each hold half of the weights. Accelerate and
# the Trainer shard too, but only on accelerators. On CPU ranks, Accelerate ignores its
# ``fsdp_plugin`` and gives you DDP, so check what a rank holds, as this script does.
#
# One job, in each framework
# --------------------------
# The Trainer expects a model that computes its own loss, so we change to a very small Llama with
# random weights. A step takes 16 rows: each of two ranks adds up the gradients of two
# *micro-batches* of four. We train with SGD, because Adam would hide a gradient that is wrong by a
# constant factor. First come **one process** and **plain DDP**, whose ``no_sync`` puts off the
# averaging until the second micro-batch. The libraries take seconds to import, so only ranks do.

import logging
import os
import tempfile
import warnings
from collections import Counter
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, StackDataset

from everyrank import figures, launch, record, span, tiny

N, MICRO_BATCH, ACCUMULATION, RATE = 2, 4, 2, 0.5


def make_model() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=tiny.VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return LlamaForCausalLM(config)


def make_rows(steps: int) -> Dataset:
    tokens = tiny.text_batches(steps, N * ACCUMULATION * MICRO_BATCH, length=16)[0].flatten(0, 1)
    return StackDataset(input_ids=tokens, labels=tokens)


def in_one_process(model: nn.Module, rows: Dataset) -> None:
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for batch in DataLoader(rows, N * ACCUMULATION * MICRO_BATCH):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def my_loader(rows: Dataset) -> DataLoader:
    return DataLoader(rows, MICRO_BATCH, sampler=DistributedSampler(rows, shuffle=False))


def with_ddp(model: nn.Module, rows: Dataset) -> None:
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for number, batch in enumerate(my_loader(rows), 1):
        last = number % ACCUMULATION == 0
        with nullcontext() if last else wrapped.no_sync():
            (wrapped(**batch).loss / ACCUMULATION).backward()
        if last:
            optimizer.step()
            optimizer.zero_grad()


# %%
# **Accelerate** leaves you the loop. ``prepare`` wraps the model in DDP and deals the loader's
# batches out to the ranks. ``accumulate`` is ``no_sync``, ``backward`` divides the loss, and the
# prepared optimizer ignores ``step`` until the last micro-batch.


def with_accelerate(model: nn.Module, rows: Dataset) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(rows, MICRO_BATCH))
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()


# %%
# **The Trainer** is a loop built on Accelerate, and you give it settings. The three in ``AS_DDP``
# turn off things that it does unasked.

AS_DDP = {
    "max_grad_norm": 0,
    "lr_scheduler_type": "constant",
    "train_sampling_strategy": "sequential",
}


def with_trainer(model: nn.Module, rows: Dataset, settings: dict[str, Any] = AS_DDP) -> None:
    from transformers import PrinterCallback, Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            ddp_backend="gloo",
            ddp_find_unused_parameters=False,
            per_device_train_batch_size=MICRO_BATCH,
            gradient_accumulation_steps=ACCUMULATION,
            optim="sgd",
            learning_rate=RATE,
            num_train_epochs=1,
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        trainer = Trainer(model, arguments, train_dataset=rows)
        trainer.remove_callback(PrinterCallback)
        trainer.train()


# %%
# **Lightning** takes the same module with either strategy, so we try DDP and FSDP.


def with_lightning(model: nn.Module, rows: Dataset, shard: bool = False) -> None:
    import lightning
    from lightning.pytorch.strategies import ModelParallelStrategy

    for name in ("lightning.pytorch", "lightning.fabric"):  # They greet you on stderr.
        logging.getLogger(name).setLevel(logging.ERROR)
    lightning.pytorch.utilities.disable_possible_user_warnings()
    warnings.filterwarnings("ignore", ".*LeafSpec")  # Lightning uses a deprecated name of PyTorch.

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def configure_model(self) -> None:
            if shard:
                fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch: dict[str, Tensor]) -> Tensor:
            return self.model(**batch).loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), RATE)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=N,
        strategy=ModelParallelStrategy(N, tensor_parallel_size=1) if shard else "ddp",
        accumulate_grad_batches=ACCUMULATION,
        max_epochs=1,
        barebones=True,  # no logs, checkpoints or progress bar
    )
    trainer.fit(Module(), my_loader(rows))


# %%
# :func:`~everyrank.launch` runs the jobs on two ranks, each for four steps and for eight, along
# with a variant that we will come to. :func:`~everyrank.record` notes what the ranks send, and
# :func:`~everyrank.span` in which job. Each framework chooses a device from those that it knows, so
# we keep them all on the CPU.

JOBS = {
    "one process": in_one_process,
    "DDP": with_ddp,
    "Accelerate": with_accelerate,
    "Trainer": with_trainer,
    "Trainer, with its defaults": partial(with_trainer, settings={}),
    "Lightning": with_lightning,  # after the others, because it unsets WORLD_SIZE when it ends
    "Lightning, sharded": partial(with_lightning, shard=True),
}
ALIKE = ["DDP", "Accelerate", "Trainer", "Lightning", "Lightning, sharded"]


def train_all() -> dict[str, Tensor]:
    # Accelerate warns without the first. It imports DeepSpeed if it can, which wants the second.
    os.environ.update(OMP_NUM_THREADS=str(torch.get_num_threads()), DS_ACCELERATOR="cpu")
    weights = {}
    for name, job in JOBS.items():
        for steps in (4, 8):
            model = make_model()
            with span(f"{name} {steps}"):
                job(model, make_rows(steps))
        whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
        weights[name] = nn.utils.parameters_to_vector(whole).detach()
    return weights


with record() as timeline:
    weights, on_rank_1 = launch(train_all, device="cpu")

for name in ALIKE:
    assert torch.equal(weights[name], on_rank_1[name])
    torch.testing.assert_close(weights[name], weights["one process"], atol=1e-4, rtol=0)
print(f"After eight steps, all five have one process's {len(weights['DDP']):,} weights.")

# %%
# What each one sends
# -------------------
# The longer run has four more steps than the shorter, and the same start and end. So the difference
# between their :lesson:`collectives <collectives>`, the calls in which ranks talk, is what four
# steps cost. Predict whether any framework adds to DDP's.


def calls(name: str, steps: int) -> Counter[tuple[str, int]]:
    return Counter(
        (e.name, e.bytes) for e in timeline.collectives(rank=0, during=f"{name} {steps}")
    )


four_steps = {name: calls(name, 8) - calls(name, 4) for name in ALIKE}
per_step = {name: Counter() for name in ALIKE}
for name, counts in four_steps.items():
    for (kind, _), count in sorted(counts.items()):
        per_step[name][kind] += count / 4

sharded = four_steps.pop("Lightning, sharded")
assert sharded["reduce_scatter", weights["DDP"].nbytes] == 4 * ACCUMULATION
assert all(counts["all_reduce", weights["DDP"].nbytes] == 4 for counts in four_steps.values())
added = {name: counts - four_steps["DDP"] for name, counts in four_steps.items()}
assert not added["Accelerate"]
assert added["Trainer"] == {("all_gather", N * 8): 4}
assert added["Lightning"] == {("broadcast", 8): 4 * ACCUMULATION}

# %%

figures.show_bars(
    per_step,
    xlabel="collectives in one step",
    title="Under DDP, one all-reduce each and a few small extras",
    alt="Bars of collectives in a step. DDP and Accelerate make one all-reduce and one broadcast. "
    "The Trainer adds an all-gather, and Lightning two more broadcasts. Sharded, Lightning makes "
    "two all-gathers and two reduce-scatters in place of the all-reduce.",
)

# %%
# Under DDP, all four sum the gradients in one all-reduce a step. The sharded job gathers the
# weights and scatters the gradients for every micro-batch. One broadcast is DDP's own: it copies
# the model's buffers from rank 0. The frameworks' extras are one number from each rank, or less,
# but each is a point at which ranks wait for each other:
#
# - The Trainer's all-gather counts the step's tokens on all ranks, so that each token weighs the
#   same when ranks have unequal numbers of them. The other three take a mean of the ranks' means,
#   which agrees here only because our rows are equally long.
# - Lightning's broadcast, before each micro-batch, says whether rank 0 has been sent ``SIGTERM``,
#   so that all ranks stop at the same place.
#
# The Trainer would make one more all-reduce, had we not turned ``ddp_find_unused_parameters`` off.
# Logging adds more: Accelerate's ``gather_for_metrics``, the Trainer's ``evaluate`` and Lightning's
# ``self.log(..., sync_dist=True)`` are all collectives. Put one under "if this is rank 0", and you
# have a job that waits for ever (:lesson:`hangs`).
#
# The defaults are not your loop's
# --------------------------------
# The Trainer without ``AS_DDP`` is what you would write first. It neither fails nor warns.

assert (weights["Trainer, with its defaults"] - weights["DDP"]).abs().max() > 0.01
print("With its defaults, the Trainer ends with other weights than DDP.")

# %%
# The Trainer clips the gradient's norm to 1, lowers the learning rate linearly to zero, and
# shuffles. Lightning has such a default too: unless your training loader has a
# ``DistributedSampler``, it adds one that shuffles, even if the loader didn't. These are sensible
# choices, but when a loss curve changes after a move to a framework, look at them before you
# suspect the ranks.
#
# Which setting is which lesson
# -----------------------------
# In all three, the batch size that you give is one rank's, so adding ranks enlarges the batch.
#
# .. list-table::
#    :header-rows: 1
#
#    * - Lesson
#      - Accelerate
#      - Trainer
#      - Lightning
#    * - :lesson:`batch_size`
#      - ``gradient_accumulation_steps``
#      - ``gradient_accumulation_steps``
#      - ``accumulate_grad_batches``
#    * - :lesson:`data_and_evaluation`
#      - ``even_batches``
#      - ``dataloader_drop_last``
#      - ``use_distributed_sampler``
#    * - :lesson:`ddp_from_scratch`
#      - ``DistributedDataParallelKwargs``
#      - ``ddp_bucket_cap_mb``
#      - ``DDPStrategy``
#    * - :lesson:`mixed_precision`
#      - ``mixed_precision="bf16"``
#      - ``bf16=True``
#      - ``precision="bf16-mixed"``
#    * - :lesson:`real_deepspeed`
#      - ``deepspeed_plugin``
#      - ``deepspeed``
#      - ``DeepSpeedStrategy``
#    * - :lesson:`fsdp`
#      - ``fsdp_plugin``
#      - ``fsdp``, ``fsdp_config``
#      - ``ModelParallelStrategy``
#    * - :lesson:`tensor_parallel`
#      - ``parallelism_config``
#      - ``parallelism_config``
#      - ``ModelParallelStrategy``
#    * - :lesson:`fault_tolerance`
#      - ``save_state``, ``load_state``
#      - ``train(resume_from_checkpoint=)``
#      - ``fit(ckpt_path=)``
#
# Next, :lesson:`lora` freezes most of a model, and looks at what is left to send.
#
# Exercise
# --------
# So that all ranks take equally many batches, Accelerate fills the last ones up with repeated
# samples. Write what its ``gather_for_metrics`` does about that: given this rank's batches and the
# size of the data set, return each sample once, in order, on every rank.

from everyrank import check, current_device


def gather_samples(batches: list[Tensor], size: int) -> Tensor:
    raise NotImplementedError


# %%
# The check lets Accelerate deal numbers in batches of two. It also runs on three ranks, so use
# ``dist.get_world_size()`` in place of ``N``.


def test_gather_samples() -> None:
    from accelerate.data_loader import BatchSamplerShard

    rank, ranks = dist.get_rank(), dist.get_world_size()
    for samples in ([7, 3, 7, 1, 5, 8, 2], [4, 9, 2, 6, 0, 5][: 2 * ranks]):
        dealt = BatchSamplerShard(BatchSampler(samples, 2, drop_last=False), ranks, rank)
        batches = [torch.tensor(batch, device=current_device()) for batch in dealt]
        result = gather_samples(batches, len(samples)).tolist()
        assert result == samples, f"the samples are {samples}, not {result}"


check(test_gather_samples, world_size=(N, 3))

# %%
# .. dropdown:: Solution
#
#    Batches are dealt in turn, so gathering them one by one restores the order, and leaves the
#    repeats at the end.
#
#    .. code-block:: python
#
#       def gather_samples(batches: list[Tensor], size: int) -> Tensor:
#           parts = []
#           for batch in batches:
#               everyones = [torch.empty_like(batch) for _ in range(dist.get_world_size())]
#               dist.all_gather(everyones, batch)
#               parts += everyones
#           return torch.cat(parts)[:size]
#
# .. dropdown:: A plausible wrong answer
#
#    One gather at the end puts rank 0's repeat in the middle, so the cut removes a real sample.
#
#    .. code-block:: python
#
#       def gather_samples(batches: list[Tensor], size: int) -> Tensor:
#           mine = torch.cat(batches)
#           parts = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
#           dist.all_gather(parts, mine)
#           return torch.cat(parts)[:size]
