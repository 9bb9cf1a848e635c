"""DDP, and then a loss on held-out text that is the same on any number of ranks.

torchrun --standalone --nproc-per-node 2 ddp_evaluate.py
"""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from common import Report, divide, parse_flags, say
from data import make_data
from model import Transformer, next_token_loss

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed


@torch.no_grad()
def evaluate(model: torch.nn.Module, data: TensorDataset, batch_size: int) -> tuple[float, int]:
    """Return the mean loss of a token, and the number of tokens, over all ranks."""
    device = next(model.parameters()).device
    share = range(dist.get_rank(), len(data), dist.get_world_size())  # Unequal, but not padded
    total, tokens = torch.tensor(0.0, device=device), torch.tensor(0, device=device)
    for x, y in DataLoader(data, batch_size, sampler=share):
        total += next_token_loss(model(x.to(device)), y.to(device)) * y.numel()
        tokens += y.numel()
    dist.all_reduce(total)  # After the loop, which ranks may run unequally often
    dist.all_reduce(tokens)
    return (total / tokens).item(), int(tokens)


def main() -> None:
    args = parse_flags(held_out=(17, "passages to evaluate on"))
    device = init_distributed()
    torch.manual_seed(0)
    model = Transformer(args.width, args.depth, args.heads, args.length)
    model = DistributedDataParallel(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    cut = args.steps_per_epoch * args.batch_size
    text = make_data(cut + args.held_out, args.length)
    data, held_out = TensorDataset(*text[:cut]), TensorDataset(*text[cut:])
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

    # The bare model, because a forward pass through DDP can be a collective.
    mean, tokens = evaluate(model.module.eval(), held_out, batch_size)
    say(f"held out: loss {mean:.4f} on {tokens} tokens")
    report.finish()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
