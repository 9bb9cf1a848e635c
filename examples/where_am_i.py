"""Train with DDP on the CPU. Each rank prints a line of JSON: its place, weights and connections.

On each of two machines, with --node-rank 0 on machine A and 1 on the other:

    torchrun --nnodes 2 --nproc-per-node 2 --master-addr A --node-rank 0 where_am_i.py
"""

import json
import os
from collections.abc import Callable

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

VARIABLES = ["GROUP_RANK", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"]


def train(rank: int, world_size: int, wrap: Callable[[nn.Module], nn.Module]) -> torch.Tensor:
    torch.manual_seed(0)
    batches, model = torch.randn(10, 24, 4), nn.Linear(4, 1)  # (steps, batch, features)
    wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        x = batch.chunk(world_size)[rank]
        optimizer.zero_grad()
        (wrapped(x) - x[:, :1]).square().mean().backward()
        optimizer.step()
    return model.weight.detach()


def main() -> None:
    dist.init_process_group(dist.get_default_backend_for_device("cpu"))
    weight = train(dist.get_rank(), dist.get_world_size(), DistributedDataParallel)
    place = {name: int(os.environ[name]) for name in VARIABLES}
    ports = [(c.laddr.port, c.raddr.port) for c in psutil.Process().net_connections() if c.raddr]
    report = json.dumps({**place, "weight": weight.tolist(), "ports": ports})
    print(f"{report}\n", end="")  # In one piece, or two ranks' lines could run into each other.
    dist.barrier()  # Keep the connections open until every rank has listed them.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
