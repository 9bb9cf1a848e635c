"""Five collectives, and what each rank holds before and after them.

torchrun --standalone --nproc-per-node 3 five_collectives.py
"""

import torch
import torch.distributed as dist
from torch import Tensor

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed


def all_reduce(x: Tensor) -> Tensor:
    dist.all_reduce(x)
    return x


def broadcast(x: Tensor) -> Tensor:
    dist.broadcast(x, src=0)
    return x


def all_gather(x: Tensor) -> Tensor:
    slots = [torch.empty_like(x) for _ in range(dist.get_world_size())]
    dist.all_gather(slots, x)
    return torch.cat(slots)


def reduce_scatter(x: Tensor) -> Tensor:
    pieces = list(x.chunk(dist.get_world_size()))
    piece = torch.empty_like(pieces[0])
    dist.reduce_scatter(piece, pieces)
    return piece


def all_to_all(x: Tensor) -> Tensor:
    received = torch.empty_like(x)
    dist.all_to_all_single(received, x)
    return received


def main() -> None:
    device = init_distributed()
    rank, world_size = dist.get_rank(), dist.get_world_size()
    row = 10 * (rank + 1) + torch.arange(1, world_size + 1, device=device)
    for collective in (all_reduce, broadcast, all_gather, reduce_scatter, all_to_all):
        before = row[:1] if collective is all_gather else row
        after = collective(before.clone())
        name = collective.__name__ if rank == 0 else ""
        for turn in range(world_size):  # Take turns, or the lines would come in any order.
            if turn == rank:
                print(f"{name:15} rank {rank}: {before.tolist()} -> {after.tolist()}", flush=True)
            dist.barrier()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
