"""DDP with each replica on two devices. With too few, a replica's halves share one.

torchrun --standalone --nproc-per-node 2 ddp_two_devices.py
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the group's threads alive at exit.
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from common import Report, divide, parse_flags
from data import make_data
from model import Transformer, next_token_loss


def init_with_two_devices() -> tuple[torch.device, torch.device]:
    rank, ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    first = second = torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and (count := torch.accelerator.device_count()) >= ranks:
        first = torch.device(accelerator.type, rank)
        second = torch.device(accelerator.type, rank + ranks) if count >= 2 * ranks else first
        torch.accelerator.set_device_index(rank)
    # No device_id: a group that was given one accepts tensors on that device only.
    dist.init_process_group(dist.get_default_backend_for_device(first))
    return first, second


class OnTwoDevices(torch.nn.Module):
    def __init__(self, model: Transformer, first: torch.device, second: torch.device) -> None:
        super().__init__()
        layers = torch.nn.Sequential(model.embed, *model.blocks.values(), model.norm, model.head)
        half = len(layers) // 2
        self.front, self.back = layers[:half].to(first), layers[half:].to(second)
        self.second = second

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.back(self.front(x).to(self.second))


def main() -> None:
    args = parse_flags()
    device, second = init_with_two_devices()
    torch.manual_seed(0)
    model = Transformer(args.width, args.depth, args.heads, args.length)
    model = DistributedDataParallel(OnTwoDevices(model, device, second))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    data = make_data(args.steps_per_epoch * args.batch_size, args.length)
    sampler = DistributedSampler(data)
    batch_size = divide(args.batch_size, dist.get_world_size(), "--batch-size")
    loader = DataLoader(data, batch_size, sampler=sampler)

    report = Report(args, device)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for x, y in loader:
            x, y = x.to(device), y.to(second)
            loss = next_token_loss(model(x), y).to(device)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss.detach(), op=dist.ReduceOp.AVG)  # Only for the report
            report.step(loss)
    report.finish()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
