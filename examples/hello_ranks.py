"""Each copy of this program has a number, and together they add their numbers up.

torchrun --standalone --nproc-per-node 3 hello_ranks.py
"""

import torch
import torch.distributed as dist

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed


def main() -> None:
    device = init_distributed()
    rank, world_size = dist.get_rank(), dist.get_world_size()
    number = torch.tensor(rank + 1, device=device)
    dist.all_reduce(number)  # Each copy's number becomes the sum of them all.
    for turn in range(world_size):  # Take turns, or the lines would come in any order.
        if turn == rank:
            print(f"rank {rank} of {world_size}, on {device}: the sum is {number}", flush=True)
        dist.barrier()  # Wait for the others.


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
