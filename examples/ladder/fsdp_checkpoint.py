"""Fully sharded data parallelism that saves after each epoch, and resumes on any number of ranks.

torchrun --standalone --nproc-per-node 2 fsdp_checkpoint.py
"""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from common import Report, divide, parse_flags, say
from data import make_data
from model import Transformer, next_token_loss

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed

FOLDER = Path("checkpoints")  # On several machines, this must be on a disk that they share.


def training_state(model: torch.nn.Module, optimizer: torch.optim.Optimizer, epochs: int) -> dict:
    weights, averages = get_state_dict(model, optimizer)  # Still sharded
    return {"model": weights, "optimizer": averages, "epochs": epochs}


def load(model: torch.nn.Module, optimizer: torch.optim.Optimizer, path: Path) -> int:
    """Restore both, and return the number of epochs that are done."""
    state = training_state(model, optimizer, epochs=0)
    dcp.load(state, checkpoint_id=path)  # Fills it in place.
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return state["epochs"]


def main() -> None:
    args = parse_flags()
    device = init_distributed()
    torch.manual_seed(0)
    model = Transformer(args.width, args.depth, args.heads, args.length)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for block in model.blocks.values():
        fully_shard(block, mesh=mesh)  # This also moves it to the device.
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    data = make_data(args.steps_per_epoch * args.batch_size, args.length)
    sampler = DistributedSampler(data)
    batch_size = divide(args.batch_size, dist.get_world_size(), "--batch-size")
    loader = DataLoader(data, batch_size, sampler=sampler)

    done = 0
    if finished := sorted(FOLDER.glob("epoch-*/.metadata")):  # A save writes that file last.
        done = load(model, optimizer, finished[-1].parent)
        say(f"resumed after epoch {done}")
    report = Report(args, device, done * len(loader))
    for epoch in range(done, args.epochs):
        sampler.set_epoch(epoch)
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            loss = next_token_loss(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss.detach(), op=dist.ReduceOp.AVG)  # Only for the report
            report.step(loss)
        path = FOLDER / f"epoch-{epoch + 1:06}"
        dcp.save(training_state(model, optimizer, epoch + 1), checkpoint_id=path)  # On every rank
        say(f"saved {path.as_posix()}")
    report.finish()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
