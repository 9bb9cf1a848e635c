"""Data parallelism with LoRA: the model is frozen, and only small adapters are trained and saved.

torchrun --standalone --nproc-per-node 2 ddp_lora.py
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from common import Report, divide, parse_flags
from data import make_data
from model import Transformer, next_token_loss

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed


class Adapted(nn.Module):
    """A linear layer, with two thin matrices beside it."""

    def __init__(self, base: nn.Linear, narrow: int) -> None:
        super().__init__()
        self.base = base
        self.lora_A = nn.Linear(base.in_features, narrow, bias=False)
        self.lora_B = nn.Linear(narrow, base.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.lora_B(self.lora_A(x))


def add_adapters(model: nn.Module, narrow: int) -> None:
    model.requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.set_submodule(name, Adapted(layer, narrow))


def main() -> None:
    args = parse_flags()
    device = init_distributed()
    torch.manual_seed(0)
    model = Transformer(args.width, args.depth, args.heads, args.length)
    add_adapters(model, narrow=2)  # Before wrapping
    model = DistributedDataParallel(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    data = make_data(args.steps_per_epoch * args.batch_size, args.length)
    sampler = DistributedSampler(data)
    batch_size = divide(args.batch_size, dist.get_world_size(), "--batch-size")
    loader = DataLoader(data, batch_size, sampler=sampler)

    report = Report(args, device)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            loss = next_token_loss(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss.detach(), op=dist.ReduceOp.AVG)  # Only for the report
            report.step(loss)
    report.finish()
    if dist.get_rank() == 0:
        weights = model.module.state_dict()
        torch.save({name: weights[name].cpu() for name in weights if "lora_" in name}, "lora.pt")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
