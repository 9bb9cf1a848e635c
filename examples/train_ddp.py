"""Train a small language model on lines of text, with DDP.

    torchrun --standalone --nproc-per-node 2 train_ddp.py --out run

If that stalls, this machine's name may not resolve: add --local-addr 127.0.0.1 after torchrun.
The same command resumes from the last checkpoint, and other text or settings need another --out.
It needs PyTorch, and everyrank's accelerator.py.
"""

import argparse
import copy
import gc
import hashlib
import logging
import math
import os
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout  # It comes with PyTorch.
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.data import DataLoader, Dataset

try:
    from accelerator import current_device, init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import current_device, init_distributed

IGNORED, LONGEST = -100, 128
Run = dict[str, str]


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--out", type=Path, default=Path("run"), help="the checkpoint's folder")
    add("--text", type=Path, help="a UTF-8 file with a sample on each line (default: some sums)")
    add("--steps", type=int, default=100, help="optimizer steps in all")
    add("--batch-size", type=int, default=24, help="samples in a step, on any number of ranks")
    add("--micro-batch", type=int, default=8, help="samples in a forward pass")
    add("--save-every", type=int, default=25, help="steps between evaluations and checkpoints")
    add("--lr", type=float, default=3e-3)
    add("--dropout", type=float, default=0.0)
    add("--bf16", action="store_true", help="compute in bfloat16")
    flags = parser.parse_args()
    if not all(n > 0 for n in (flags.steps, flags.batch_size, flags.micro_batch, flags.save_every)):
        parser.error("--steps, --batch-size, --micro-batch and --save-every must be at least 1")
    return flags


def read_samples(path: Path | None) -> list[bytes]:
    if path is None:
        lines = [f"{n**3 // 7}+{n}={n**3 // 7 + n}" for n in range(250)]
    else:
        try:
            lines = path.read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            sys.exit(f"error: --text must name a UTF-8 file: {error}")
    whole = [f"\n{line}\n".encode() for line in lines if line.strip()]
    samples = [line[:LONGEST] for line in whole]
    for line in whole:  # A long line goes on in more samples. Their first byte is only an input.
        samples += [line[n : n + LONGEST] for n in range(LONGEST - 1, len(line) - 1, LONGEST - 1)]
    return samples


class Bytes(Dataset[Tensor]):
    def __init__(self, samples: list[bytes]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Tensor:
        return torch.tensor(list(self.samples[index]))


def pad(samples: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return inputs, and for each the token that follows it. Padding is never a target."""
    tokens = nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=IGNORED)
    return tokens.clamp(min=0), nn.functional.pad(tokens[:, 1:], (0, 1), value=IGNORED)


class Model(nn.Module):
    def __init__(self, dropout: float, width: int = 64, depth: int = 2) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(LONGEST, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout, "gelu", batch_first=True)
            for _ in range(depth)
        )
        self.head = nn.Linear(width, 256, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        x = self.tokens(tokens) + self.positions(torch.arange(length, device=tokens.device))
        future = torch.ones(length, length, dtype=torch.bool, device=tokens.device).triu(1)
        for block in self.blocks:
            x = block(x, future, is_causal=True)
        return self.head(x)


def summed_loss(model: nn.Module, inputs: Tensor, targets: Tensor, bf16: bool) -> Tensor:
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=bf16):
        logits = model(inputs)
    return nn.functional.cross_entropy(
        logits.float().flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="sum"
    )


def batches_from(start: int, count: int, flags: argparse.Namespace) -> Iterator[list[int]]:
    """A batch follows from its step's number, so a resumed run reads nothing twice."""
    per_epoch = count // flags.batch_size
    for step in range(start, flags.steps):
        epoch, index = divmod(step, per_epoch)
        if index == 0 or step == start:
            order = torch.randperm(count, generator=torch.Generator().manual_seed(epoch))
        batch = order[index * flags.batch_size : (index + 1) * flags.batch_size].tolist()
        yield batch[dist.get_rank() :: dist.get_world_size()]


def backward(model: Any, inputs: Tensor, targets: Tensor, flags: argparse.Namespace) -> float:
    """Accumulate the gradient of the mean loss per token of the batch, and return that loss."""
    tokens, loss = (targets != IGNORED).sum(), torch.zeros((), device=inputs.device)
    dist.all_reduce(tokens)
    for start in range(0, len(inputs), flags.micro_batch):
        rows = slice(start, start + flags.micro_batch)
        with model.no_sync() if rows.stop < len(inputs) else nullcontext():
            part = summed_loss(model, inputs[rows], targets[rows], flags.bf16) / tokens
            (part * dist.get_world_size()).backward()  # The ranks' gradients will be averaged.
        loss += part.detach()
    dist.all_reduce(loss)
    return loss.item()


@torch.no_grad()
def evaluate(model: nn.Module, samples: list[bytes], flags: argparse.Namespace) -> float:
    device = current_device()
    sums = torch.zeros(2, device=device)
    # Ranks make equally many forward passes, as a sharded model needs. A filler has no targets.
    fillers = [b"\n"] * (-len(samples) % dist.get_world_size())
    samples = (samples + fillers)[dist.get_rank() :: dist.get_world_size()]
    model.eval()
    for inputs, targets in DataLoader(Bytes(samples), flags.micro_batch, collate_fn=pad):
        sums[0] += summed_loss(model, inputs.to(device), targets.to(device), flags.bf16)
        sums[1] += (targets != IGNORED).sum().item()
    model.train()
    dist.all_reduce(sums)
    return (sums[0] / sums[1]).item()


def claim(folder: Path) -> FileLock:
    """Keep other jobs out of the folder. The system frees the lock of a job that is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    lock, taken = FileLock(folder / "checkpoint.lock"), torch.tensor(0, device=current_device())
    try:
        if dist.get_rank() == 0:
            lock.acquire(blocking=False)
    except Timeout:
        taken += 1
    except (OSError, NotImplementedError) as error:  # Some clusters' file systems have no locks.
        logging.warning("can't lock %s, so start no second job there: %s", folder, error)
    dist.broadcast(taken, src=0)
    if taken:
        sys.exit(f"error: another job holds {lock.lock_file}. Stop it, or change --out.")
    return lock


def describe(flags: argparse.Namespace, samples: list[bytes]) -> Run:
    """Return what a resumed run must keep. A flag that you add counts, unless you make it free."""
    free = ("out", "micro_batch", "save_every")
    run = {name: str(value) for name, value in vars(flags).items() if name not in free}
    return run | {"text": f"one with the hash {hashlib.sha256(b''.join(samples)).hexdigest()[:16]}"}


def describe_format_1(state: dict[str, Any], scheduler: LambdaLR, run: Run) -> Run:
    """Such a checkpoint has no settings, but its first and last rates show --lr and --steps."""
    rates, step = state["optimizer"]["param_groups"][0], state["scheduler"]["last_epoch"]
    if rates["lr"] == 0:
        sys.exit("error: a finished run is in --out, and may have had other text. Change --out.")
    logging.warning("the checkpoint can't confirm --text, --batch-size, --dropout or --bf16")
    fits = math.isclose(rates["lr"], rates["initial_lr"] * scheduler.lr_lambdas[0](step))
    return run | {"lr": str(rates["initial_lr"]), "steps": run["steps"] if fits else "different"}


def save(path: Path, model: nn.Module, scheduler: LambdaLR, run: Run) -> None:
    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights, moments = get_state_dict(model, scheduler.optimizer, options=options)
    if dist.get_rank() != 0:  # Not earlier: gathering a sharded model takes every rank.
        return
    state = dict(model=weights, optimizer=moments, scheduler=scheduler.state_dict())
    with path.with_suffix(".partial").open("wb") as file:
        torch.save(state | {"format": 2, "run": run}, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, path)  # A crash leaves the old checkpoint or the new, never a part.


def restore(path: Path, model: nn.Module, scheduler: LambdaLR, run: Run) -> None:
    state = torch.load(path, mmap=True)
    if state.get("format") not in (1, 2):
        sys.exit(f"error: {path} is not this script's. Change --out.")
    stored = state["run"] if state["format"] == 2 else describe_format_1(state, scheduler, run)
    if changed := [name for name in run if stored.get(name) != run[name]]:
        was = ", ".join(f"--{name.replace('_', '-')} was {stored.get(name)}" for name in changed)
        sys.exit(f"error: {path} is another run's: {was}. Repeat its flags, or change --out.")
    set_state_dict(
        model,
        scheduler.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=StateDictOptions(full_state_dict=True),
    )
    scheduler.load_state_dict(state["scheduler"])
    # While any tensor maps the file, its space can't be freed, and Windows can't replace it.
    scheduler.optimizer.load_state_dict(copy.deepcopy(scheduler.optimizer.state_dict()))
    del state
    gc.collect()  # set_state_dict leaves the loaded tensors in reference cycles.


def main() -> None:
    flags = parse_flags()
    device = init_distributed()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if flags.batch_size % ranks:
        sys.exit(f"error: --batch-size must be a multiple of the {ranks} ranks.")
    logging.basicConfig(stream=sys.stdout, format="%(message)s", level=logging.INFO)
    logging.getLogger().disabled = rank != 0

    samples = read_samples(flags.text)
    training, held_out = [s for n, s in enumerate(samples) if n % 10], samples[::10]
    if len(training) < flags.batch_size:
        sys.exit(f"error: only {len(training)} samples to train on. Lower --batch-size.")
    lock, run = claim(flags.out), describe(flags, samples)

    torch.manual_seed(0)
    model = DistributedDataParallel(Model(flags.dropout).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), flags.lr)
    scheduler = LambdaLR(  # five steps of warm-up, and half a cosine
        optimizer, lambda n: min((n + 1) / 5, (1 + math.cos(math.pi * n / flags.steps)) / 2)
    )
    if (checkpoint := flags.out / "checkpoint.pt").exists():
        restore(checkpoint, model, scheduler, run)
        logging.info("resumed after step %d", scheduler.last_epoch)

    start = scheduler.last_epoch  # Despite its name, it counts our steps.
    order = batches_from(start, len(training), flags)
    loader = DataLoader(Bytes(training), batch_sampler=order, collate_fn=pad)
    for step, (inputs, targets) in enumerate(loader, start + 1):
        torch.manual_seed(step * ranks + rank)  # Dropout follows from the step and the rank.
        loss = backward(model, inputs.to(device), targets.to(device), flags)
        if not math.isfinite(loss):
            sys.exit(f"error: the loss of step {step} is {loss}. Lower --lr, and change --out.")
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        logging.info("step %d: loss %.5f", step, loss)
        if step % flags.save_every == 0 or step == flags.steps:
            logging.info("step %d: held-out loss %.5f", step, evaluate(model, held_out, flags))
            save(checkpoint, model, scheduler, run)
    lock.release()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
