"""A training script that survives a failure: the same command starts the run and resumes it.

It keeps checkpoint.pt in the working folder, which several machines must share. On SIGTERM it saves
and stops. The lesson fault_tolerance explains each part. If the command stalls, this machine's name
may not resolve: add --local-addr 127.0.0.1 after torchrun.

export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
torchrun --standalone --nproc-per-node 2 --max-restarts 2 resumable.py
"""

import hashlib
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler, TensorDataset

try:
    from accelerator import current_device, init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import current_device, init_distributed

STEPS, SAVE_EVERY, LR = 30, 5, 0.02
BATCH = 12  # The samples of all ranks together.
State = dict[str, Any]

inputs = torch.randn(96, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
data = TensorDataset(inputs, inputs[:, :4].argmax(dim=1))


def hash_of(data: TensorDataset) -> str:
    # Another kind of CPU may draw the same inputs with other last digits.
    stored = b"".join(tensor.float().numpy().tobytes() for tensor in data.tensors)
    return hashlib.sha256(stored).hexdigest()[:16]


class Run:
    def __init__(self, dropout: float = 0.2) -> None:
        if BATCH % dist.get_world_size():
            sys.exit(f"error: BATCH must be a multiple of the {dist.get_world_size()} ranks.")
        self.settings = dict(steps=STEPS, batch=BATCH, lr=LR, dropout=dropout, data=hash_of(data))
        torch.manual_seed(0)
        layers = nn.Linear(8, 32), nn.Tanh(), nn.Dropout(dropout), nn.Linear(32, 4)
        self.model = nn.Sequential(*layers).to(current_device(), torch.float64)
        self.ddp = DistributedDataParallel(self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=LR)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda t: 1 - t / STEPS)
        self.step = self.samples_seen = 0
        torch.manual_seed(1 + dist.get_rank())

    def advance(self) -> None:
        epoch, done = divmod(self.samples_seen, len(data))
        sampler: DistributedSampler[Any] = DistributedSampler(data)
        sampler.set_epoch(epoch)
        ranks = dist.get_world_size()
        mine = list(sampler)[done // ranks : (done + BATCH) // ranks]
        x, y = (tensor.to(current_device()) for tensor in data[mine])
        self.optimizer.zero_grad()
        nn.functional.cross_entropy(self.ddp(x), y).backward()
        self.optimizer.step()
        self.scheduler.step()
        self.step += 1
        self.samples_seen += BATCH

    def weights(self) -> Tensor:
        return nn.utils.parameters_to_vector(self.model.parameters()).detach().cpu()


def generators() -> list[Any]:
    device = current_device()
    return [torch] if device.type == "cpu" else [torch, torch.get_device_module(device)]


def snapshot(run: Run) -> State:
    random: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(random, [module.get_rng_state() for module in generators()])
    return {
        "settings": run.settings,
        "step": run.step,
        "model": run.model.state_dict(),
        "optimizer": run.optimizer.state_dict(),
        "scheduler": run.scheduler.state_dict(),
        "random state": random,
        "data position": run.samples_seen,
    }


def restore(run: Run, state: State) -> None:
    # A checkpoint without settings still shows its first learning rate.
    lr = state["scheduler"]["base_lrs"][0]
    stored = state.get("settings", run.settings | {"lr": lr})
    if was := {key: stored.get(key) for key, now in run.settings.items() if stored.get(key) != now}:
        sys.exit(f"error: the checkpoint is another run's, which had {was}. Use another folder.")
    run.step, run.samples_seen = state["step"], state["data position"]
    run.model.load_state_dict(state["model"])
    run.optimizer.load_state_dict(state["optimizer"])
    run.scheduler.load_state_dict(state["scheduler"])
    if dist.get_rank() < len(state["random state"]):  # An added rank keeps its own seed.
        for module, saved in zip(generators(), state["random state"][dist.get_rank()], strict=True):
            module.set_rng_state(saved)


def save(state: State, path: Path) -> None:
    unfinished = path.with_suffix(".unfinished")
    with unfinished.open("wb") as file:
        torch.save(state, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(unfinished, path)


def train(run: Run, path: Path, should_stop: Callable[[], bool]) -> None:
    if path.exists():
        restore(run, torch.load(path, map_location="cpu"))
    stop = False
    while run.step < STEPS and not stop:
        run.advance()
        stop = should_stop()
        if stop or run.step % SAVE_EVERY == 0:
            state = snapshot(run)
            if dist.get_rank() == 0:
                save(state, path)


@contextmanager
def catching_sigterm() -> Iterator[list[int]]:
    received: list[int] = []
    previous = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield received
    finally:
        signal.signal(signal.SIGTERM, previous)


def on_any_rank(flag: bool) -> bool:
    anywhere = torch.tensor(int(flag), device=current_device())
    dist.all_reduce(anywhere, dist.ReduceOp.MAX)
    return bool(anywhere)


def claim() -> FileLock:
    """Keep other jobs out of the folder. The system frees the lock of a job that is killed."""
    lock, taken = FileLock("checkpoint.lock"), False
    try:
        if dist.get_rank() == 0:
            lock.acquire(blocking=False)
    except Timeout:
        taken = True
    except (OSError, NotImplementedError) as error:  # Some clusters' file systems have no locks.
        print(f"Can't lock this folder, so start no second job in it: {error}")
    if on_any_rank(taken):
        sys.exit("error: another job holds checkpoint.lock. Stop it, or use another folder.")
    return lock


def main() -> None:
    init_distributed()
    lock, run = claim(), Run()
    with catching_sigterm() as received:
        train(run, Path("checkpoint.pt"), lambda: on_any_rank(bool(received)))
    lock.release()
    if dist.get_rank() == 0:
        print(f"Stopped after step {run.step} of {STEPS}.")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
