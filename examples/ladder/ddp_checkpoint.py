"""DDP that saves checkpoint.pt after each epoch, and resumes from it if it is there.

torchrun --standalone --nproc-per-node 2 ddp_checkpoint.py
"""

import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from common import Report, divide, parse_flags
from data import make_data
from model import Transformer, next_token_loss

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed


def main() -> None:
    args = parse_flags()
    device = init_distributed()
    torch.manual_seed(0)
    model = Transformer(args.width, args.depth, args.heads, args.length)
    model = DistributedDataParallel(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    data = make_data(args.steps_per_epoch * args.batch_size, args.length)
    sampler = DistributedSampler(data)
    batch_size = divide(args.batch_size, dist.get_world_size(), "--batch-size")
    loader = DataLoader(data, batch_size, sampler=sampler)

    epochs_done = 0
    if os.path.exists("checkpoint.pt"):
        saved = torch.load("checkpoint.pt", map_location=device)
        model.module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        epochs_done = saved["epochs"]

    report = Report(args, device, done=epochs_done * len(loader))
    for epoch in range(epochs_done, args.epochs):
        sampler.set_epoch(epoch)
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            loss = next_token_loss(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss.detach(), op=dist.ReduceOp.AVG)  # Only for the report
            report.step(loss)
        if dist.get_rank() == 0:
            state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state | {"epochs": epoch + 1}, "checkpoint.part")
            os.replace("checkpoint.part", "checkpoint.pt")  # A crash can't leave half a file.
        dist.barrier()
    report.finish()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
