"""Train a small language model on one device.

python one_device.py
"""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, RandomSampler

from common import Report, parse_flags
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
    model.to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    data = make_data(args.steps_per_epoch * args.batch_size, args.length)
    sampler = RandomSampler(data, generator=torch.Generator())
    batch_size = args.batch_size
    loader = DataLoader(data, batch_size, sampler=sampler)

    report = Report(args, device)
    for epoch in range(args.epochs):
        sampler.generator.manual_seed(epoch)
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            loss = next_token_loss(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            report.step(loss)
    report.finish()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
