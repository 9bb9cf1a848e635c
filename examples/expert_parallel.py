"""A mixture of experts: each rank has some of the experts, and the tokens travel to them.

torchrun --standalone --nproc-per-node 2 expert_parallel.py
"""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import mse_loss, one_hot

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed

EXPERTS, WIDTH, CAPACITY_FACTOR = 4, 16, 1.25
STEPS, BATCH, BALANCE = 200, 128, 0.1
DTYPE = torch.float64  # So that rounding is too small to tip the router's choice


class Routing(NamedTuple):
    kept: Tensor  # (tokens,): whether each found a free slot
    load: Tensor  # (experts,): the fraction of the tokens that chose each
    balancing_loss: Tensor


def exchange(tensor: Tensor) -> Tensor:
    """Send piece r of the tensor to rank r, and return the pieces that arrive."""
    received = tensor.new_empty(tensor.shape)
    dist.all_to_all_single(received, tensor.contiguous())
    return received


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return exchange(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return exchange(gradient)


class Mixture(nn.Module):
    def __init__(self, rank: int = 0, ranks: int = 1) -> None:
        super().__init__()
        torch.manual_seed(1)
        linear = partial(nn.Linear, dtype=DTYPE)
        self.ranks, self.router = ranks, linear(WIDTH, EXPERTS, bias=False)
        nn.init.normal_(self.router.weight, std=0.02)
        # Building them all gives every world size the same weights. A large model would not do so.
        experts = [
            nn.Sequential(linear(WIDTH, 32), nn.ReLU(), linear(32, WIDTH)) for _ in range(EXPERTS)
        ]
        each = EXPERTS // ranks
        self.experts = nn.ModuleList(experts[rank * each : (rank + 1) * each])

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        probabilities = self.router(x).softmax(dim=1)  # (tokens, experts)
        probability, expert = probabilities.max(dim=1)
        chosen = one_hot(expert, EXPERTS)
        slot = (chosen.cumsum(dim=0) * chosen).sum(dim=1) - 1  # A token's place in its queue
        capacity = math.ceil(CAPACITY_FACTOR * len(x) / EXPERTS)
        kept = slot < capacity
        slots, answers = x.new_zeros(EXPERTS, capacity, WIDTH), torch.zeros_like(x)
        slots[expert[kept], slot[kept]] = x[kept]
        answers[kept] = self.run_experts(slots)[expert[kept], slot[kept]]
        load = chosen.to(x.dtype).mean(dim=0)
        balancing_loss = EXPERTS * (load * probabilities.mean(dim=0)).sum()
        return x + probability[:, None] * answers, Routing(kept, load, balancing_loss)

    def run_experts(self, slots: Tensor) -> Tensor:
        travel = AllToAll.apply if self.ranks > 1 else nn.Identity()
        arrived = travel(slots).unflatten(0, (self.ranks, -1))  # (sender, expert, slot, width)
        answers = [expert(arrived[:, index]) for index, expert in enumerate(self.experts)]
        return travel(torch.stack(answers, dim=1).flatten(0, 1))


def average_gradients(layer: Mixture) -> None:
    for parameter in layer.parameters():
        if parameter.grad is not None:
            if parameter is layer.router.weight:  # The experts' are sums over all ranks already.
                dist.all_reduce(parameter.grad)
            parameter.grad /= layer.ranks


def make_data() -> tuple[Tensor, Tensor]:
    """Return every step's tokens and targets. Each of four kinds needs another linear map."""
    torch.manual_seed(1)
    centres = torch.randn(EXPERTS, WIDTH, dtype=DTYPE)
    maps = torch.randn(EXPERTS, WIDTH, WIDTH, dtype=DTYPE) / WIDTH**0.5
    kinds = torch.randint(EXPERTS, (STEPS, BATCH))
    inputs = 0.5 * (1 + centres[kinds] + torch.randn(STEPS, BATCH, WIDTH, dtype=DTYPE))
    return inputs, inputs + torch.einsum("sbi,sbio->sbo", inputs, maps[kinds])


def main() -> None:
    device = init_distributed()
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if EXPERTS % ranks or BATCH % ranks:
        raise SystemExit(f"{ranks} ranks can't share {EXPERTS} experts and {BATCH} tokens evenly.")
    layer = Mixture(rank, ranks).to(device)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)
    for step, batch in enumerate(zip(*make_data(), strict=True), start=1):
        x, y = (tensor.chunk(ranks)[rank].to(device) for tensor in batch)
        output, routing = layer(x)
        loss = mse_loss(output, y)
        (loss + BALANCE * routing.balancing_loss).backward()
        average_gradients(layer)
        optimizer.step()
        optimizer.zero_grad()
        if step % 25 == 0:
            means = torch.stack([loss.detach(), 1 - routing.kept.to(DTYPE).mean()])
            dist.all_reduce(means, op=dist.ReduceOp.AVG)
            if rank == 0:
                print(f"step {step}: loss {means[0]:.4f}, {means[1]:.0%} of the tokens dropped")
    dist.barrier()  # A backend's thread that is still busy when Python exits aborts the rank.


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
