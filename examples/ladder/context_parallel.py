"""Context parallelism: each rank has the whole model, and a part of each passage.

torchrun --standalone --nproc-per-node 2 context_parallel.py
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from common import Report, divide, parse_flags
from data import make_data
from model import Transformer, next_token_loss

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed


class Trade(torch.autograd.Function):
    """Deal out one dimension to the ranks, and join their pieces along another."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, split: int, join: int) -> Tensor:
        ctx.opposite = join, split
        outgoing = torch.stack(x.chunk(dist.get_world_size(), split)).contiguous()
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing)
        return torch.cat(incoming.unbind(), join)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return Trade.apply(gradient, *ctx.opposite), None, None


def attend_by_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """For attention alone, a rank holds every token of some heads."""
    heads, tokens = 1, 2  # dimensions
    q, k, v = (Trade.apply(x, heads, tokens) for x in (q, k, v))
    return Trade.apply(scaled_dot_product_attention(q, k, v, is_causal=True), tokens, heads)


def main() -> None:
    args = parse_flags()
    device = init_distributed()
    torch.manual_seed(0)
    model = Transformer(args.width, args.depth, args.heads, args.length)
    divide(args.heads, dist.get_world_size(), "--heads")  # A rank takes whole heads.
    for block in model.blocks.values():
        block.attention.attend = attend_by_heads
    model = DistributedDataParallel(model.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    data = make_data(args.steps_per_epoch * args.batch_size, args.length)
    sampler = DistributedSampler(data, num_replicas=1, rank=0)  # The same data for all
    batch_size = args.batch_size
    loader = DataLoader(data, batch_size, sampler=sampler)
    share = divide(args.length, dist.get_world_size(), "--length")
    mine = torch.arange(share, device=device) + dist.get_rank() * share  # This rank's positions

    report = Report(args, device)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            loss = next_token_loss(model(x[:, mine], mine), y[:, mine])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            dist.all_reduce(loss.detach(), op=dist.ReduceOp.AVG)  # Only for the report
            report.step(loss)
    report.finish()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
