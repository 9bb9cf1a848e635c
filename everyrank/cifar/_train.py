"""What each rank of the trainer runs."""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from tqdm import tqdm

from everyrank import current_device

from ._checkpoint import Checkpoint, Saved
from ._job import History, Job, Outcome
from ._timeout import limited_waits
from .data.dataset import CLASSES, Dataset, Split
from .engine import Engine, initialize
from .engine.base import forked_random
from .engine.on_deepspeed import load_deepspeed
from .engine.on_torch import Replicated, TorchEngine
from .engine.shared_memory import average_through_shared_memory
from .recipes.lenet import MoENet, Recipe

# Averaging the losses shows a divergence, but takes a collective and makes the host wait.
_STEPS_PER_REDUCTION = 20
_TEST_BATCH = 500


def train(job: Job, data: Dataset, checkpoint: Checkpoint | None) -> Outcome:
    with limited_waits(job.timeout):
        return _Run(job, data, checkpoint).finish()


def epoch_order(count: int, batch_size: int, seed: int, epoch: int) -> torch.Tensor:
    """Image indices, one row for each optimizer step; a last, partial batch is left out.

    The rows don't depend on the number of ranks or on the epochs before.
    """
    order = torch.from_numpy(np.random.default_rng([seed, epoch]).permutation(count))
    return order[: count - count % batch_size].view(-1, batch_size)


class _Run:
    def __init__(self, job: Job, data: Dataset, checkpoint: Checkpoint | None) -> None:
        self.job, self.test, self.checkpoint = job, data.test, checkpoint
        self.device, self.leads = current_device(), dist.get_rank() == 0
        images = len(data.train.labels)
        self.steps_per_epoch, self.last_step = job.steps_per_epoch(images), job.last_step(images)
        self.history = History()
        self._shares: list[torch.Tensor] = []  # micro-batch losses that are not yet in history
        self._confusions: dict[int, torch.Tensor] = {}

        if job.engine == "deepspeed":
            load_deepspeed(self.device)  # an import of seconds, which is not training
        dist.barrier()
        self._since = time.perf_counter()
        torch.manual_seed(job.seed)
        model = MoENet(job.experts, job.engine) if job.experts else job.recipe.model(data.train)
        optimizer, scheduler = job.recipe.optimizer(
            model.to(self.device), job.planned_steps(images)
        )
        self.engine, *_ = initialize(
            model=model,
            optimizer=optimizer,
            lr_scheduler=scheduler,
            config=job.config,
            engine=job.engine,
        )
        # Not in initialize: there, it would hide a reader's loop from the explainer and timelines.
        if isinstance(self.engine, TorchEngine) and isinstance(self.engine._stage, Replicated):
            average_through_shared_memory(self.engine._stage.ddp, job.timeout)
        self.train = Split(*(tensor.to(self.device) for tensor in data.train))
        _seed_rank(job.seed, step=0)
        if checkpoint and checkpoint.found:
            self._resume(checkpoint.found)

    def finish(self) -> Outcome:
        while (done := len(self.history.step_losses)) < self.last_step and not self._diverged():
            self._epoch(*divmod(done, self.steps_per_epoch))
        confusion = self._evaluate().tolist()
        weights = None
        if self.job.export:
            state = self.engine._gather_state()
            weights = state["model"] if self.leads else None
        skipped = self.engine.skipped_steps
        return Outcome(self.history, skipped, confusion, self.device.type, weights)

    def _diverged(self) -> bool:
        """In float16 a loss may overflow in a healthy run, which skips that step."""
        count = _STEPS_PER_REDUCTION if self.job.config.precision == "fp16" else 1
        latest = self.history.step_losses[-count:]
        return len(latest) == count and not any(map(math.isfinite, latest))

    def _resume(self, saved: Saved) -> None:
        # DDP rearranges its buckets after its first step, and from three ranks up a gradient's
        # place in a bucket decides the order of its sum. So take that step, and then undo it.
        self._step(self._my_batches(0)[0], self._inputs(0))
        self._shares.clear()
        self.engine._restore_state(saved.state)
        self.history, done = saved.history, len(saved.history.step_losses)
        _seed_rank(self.job.seed, done)
        _restore_random(saved.random, self.device)
        if done < self.last_step:
            self.history.resumed_at.append(done)
        self._since = time.perf_counter()  # the saved time includes setting up

    def _my_batches(self, epoch: int) -> torch.Tensor:
        """This rank's image indices, of shape (steps, micro-batches, micro-batch size)."""
        config = self.job.config
        order = epoch_order(len(self.train.labels), config.batch_size, self.job.seed, epoch)
        shares = order.view(len(order), config.accumulation_steps, dist.get_world_size(), -1)
        return shares[:, :, dist.get_rank()].to(self.device)

    def _inputs(self, epoch: int) -> Callable[[torch.Tensor], torch.Tensor]:
        return self.job.recipe.inputs(self.train.images, self.job.seed, epoch)

    def _step(self, batch: torch.Tensor, inputs: Callable[[torch.Tensor], torch.Tensor]) -> None:
        engine, smoothing = self.engine, self.job.recipe.label_smoothing
        for indices in batch.unbind():
            logits = engine(inputs(indices)).float()
            loss = F.cross_entropy(logits, self.train.labels[indices], label_smoothing=smoothing)
            if isinstance(engine.module, MoENet):
                loss = loss + engine.module.auxiliary_loss()
            self._shares.append(engine.backward(loss).detach())
            engine.step()

    def _epoch(self, epoch: int, done: int) -> None:
        job, config, losses = self.job, self.job.config, self.history.step_losses
        before = epoch * self.steps_per_epoch
        batches, inputs = self._my_batches(epoch)[: self.last_step - before], self._inputs(epoch)
        log_every = math.ceil(job.log_interval / config.accumulation_steps)
        save_every = job.save_every or self.steps_per_epoch
        bar = tqdm(
            total=len(batches) * config.batch_size,
            initial=done * config.batch_size,
            desc=f"epoch {epoch + 1}/{job.epochs}",
            unit=" images",
            mininterval=1,
            disable=not self.leads,
        )
        with bar:
            for count, batch in enumerate(batches[done:], done + 1):
                self._step(batch, inputs)
                bar.update(config.batch_size)
                step, logs = before + count, count % log_every == 0
                scores = job.eval_every and step % job.eval_every == 0
                saves = self.checkpoint and (step % save_every == 0 or step == self.last_step)
                ends = count == len(batches)
                if not (logs or scores or saves or ends or count % _STEPS_PER_REDUCTION == 0):
                    continue
                with self._off_the_clock():
                    bar.set_postfix_str(f"loss {_mean(losses[before:]):.3f}", refresh=False)
                    if logs:
                        place = f"[{epoch + 1}, {count * config.accumulation_steps:5}]"
                        self._say(f"{place} loss: {_mean(losses[-log_every:]):.3f}")
                    if scores:
                        self._evaluate()
                        accuracy = self.history.evaluations[-1]["accuracy"]
                        self._say(f"step {step:,}: accuracy {accuracy:.2%}")
                    if saves:
                        self._save()
                if self._diverged():
                    return

    @contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        """Bring the history up to date, which waits for the device and for the other ranks."""
        mine = torch.stack(self._shares).view(-1, self.job.config.accumulation_steps)
        # Not an all-reduce, whose rounding would depend on how many steps are sent together.
        ranks = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
        dist.all_gather(ranks, mine)
        steps = torch.cat(ranks, dim=1).tolist()
        self.history.step_losses += [sum(shares) / len(ranks) for shares in steps]
        self._shares.clear()
        self.history.train_seconds += time.perf_counter() - self._since
        yield
        self._since = time.perf_counter()

    def _say(self, line: str) -> None:
        if self.leads:
            tqdm.write(line)
            sys.stdout.flush()

    def _evaluate(self) -> torch.Tensor:
        history, step = self.history, len(self.history.step_losses)
        if step not in self._confusions:
            with forked_random(self.device):  # how often a run is scored must not change it
                self._confusions[step] = confusion_matrix(self.engine, self.test, self.job.recipe)
        confusion = self._confusions[step]
        accuracy = confusion.trace().item() / confusion.sum().item()
        history.evaluations = [entry for entry in history.evaluations if entry["step"] < step]
        history.evaluations.append(
            {"step": step, "train_seconds": history.train_seconds, "accuracy": accuracy}
        )
        return confusion

    def _save(self) -> None:
        saved = Saved(self.history, self.engine._gather_state(), _gather_random(self.device))
        if self.leads and self.checkpoint:
            self.checkpoint.save(saved)


def _mean(losses: list[float]) -> float:
    return sum(losses) / len(losses)


@torch.no_grad()
def confusion_matrix(engine: Engine, test: Split, recipe: Recipe) -> torch.Tensor:
    """Count every test image once, by true (row) and predicted class. The same on every rank."""
    # Statistics such as BatchNorm's differ between ranks; score one model, not several.
    for buffer in engine.module.buffers():
        dist.broadcast(buffer, src=0)
    was_training = engine.training
    engine.eval()
    classes, images = len(CLASSES), len(test.labels)
    counts = torch.zeros(classes * classes, dtype=torch.int64, device=engine.device)
    # A sharded model communicates in every forward pass, so all ranks make the same passes with
    # the same shapes. The images that pad a short share are not counted.
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for indices in torch.arange(rank, images + -images % ranks, ranks).split(_TEST_BATCH):
        logits = recipe.predict(engine, test.images[indices % images].to(engine.device))
        labels = test.labels[indices[indices < images]].to(engine.device)
        cells = labels * classes + logits[: len(labels)].argmax(dim=1)
        counts += torch.bincount(cells, minlength=len(counts))
    dist.all_reduce(counts)
    engine.train(was_training)
    return counts.view(classes, classes).cpu()


def _seed_rank(seed: int, step: int) -> None:
    """Give each rank a stream of its own, for dropout and the like."""
    sequence = np.random.SeedSequence(seed, spawn_key=(step, dist.get_rank()))
    torch.manual_seed(int(sequence.generate_state(1)[0]))


def _gather_random(device: torch.device) -> list[dict[str, torch.Tensor]]:
    mine = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        mine[device.type] = torch.get_device_module(device).get_rng_state(device)
    states: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(states, mine)
    return states


def _restore_random(states: list[dict[str, torch.Tensor]], device: torch.device) -> None:
    """Continue the saved streams, if they were of as many ranks and of this type of device."""
    if len(states) == dist.get_world_size() and states[0].keys() == {"cpu", device.type}:
        mine = states[dist.get_rank()]
        torch.set_rng_state(mine["cpu"])
        if device.type != "cpu":
            torch.get_device_module(device).set_rng_state(mine[device.type], device)
