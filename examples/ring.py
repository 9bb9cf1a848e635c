"""All-reduce around a ring, from sends and receives alone.

torchrun --standalone --nproc-per-node 4 ring.py
"""

from collections.abc import Callable

import torch
import torch.distributed as dist

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed


def exchange(outgoing: torch.Tensor, dst: int, incoming: torch.Tensor, src: int) -> None:
    # If every rank called send first, none would be receiving. So start the two together.
    both = [dist.P2POp(dist.isend, outgoing, dst), dist.P2POp(dist.irecv, incoming, src)]
    for handle in dist.batch_isend_irecv(both):
        handle.wait()


def ring_all_reduce(x: torch.Tensor, after_step: Callable[[], None] = lambda: None) -> None:
    rank, N = dist.get_rank(), dist.get_world_size()
    following, preceding = (rank + 1) % N, (rank - 1) % N
    chunks = x.tensor_split(N)  # Views: writing to a chunk writes to x.
    for step in range(2 * (N - 1)):
        # The chunk that arrives in one step is the one that leaves in the next.
        leaving, arriving = chunks[(rank - step - 1) % N], chunks[(rank - step - 2) % N]
        if step < N - 1:
            subtotal = torch.empty_like(arriving)
            exchange(leaving, following, subtotal, preceding)
            arriving += subtotal
        else:
            exchange(leaving, following, arriving, preceding)
        after_step()


def main() -> None:
    device = init_distributed()
    rank, N = dist.get_rank(), dist.get_world_size()
    x = torch.full((N,), 2**rank, device=device)  # In binary, each digit of a sum is one rank's.
    expected, states = x.clone(), [x.tolist()]
    ring_all_reduce(x, after_step=lambda: states.append(x.tolist()))
    dist.all_reduce(expected)
    if rank == 0:
        for step, state in enumerate(states):
            print(f"rank 0 after step {step}:", *(f"{value:0{N}b}" for value in state))
        print("the same as dist.all_reduce:", torch.equal(x, expected))


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
