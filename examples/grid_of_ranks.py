"""Four ranks as a grid: a sum along each of its dimensions, and a matrix spread over it.

torchrun --standalone --nproc-per-node 4 grid_of_ranks.py
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed


def make_grid(device: torch.device) -> DeviceMesh:
    return init_device_mesh(device.type, (2, 2), mesh_dim_names=("machine", "local"))


def sum_over(group: dist.ProcessGroup, device: torch.device) -> int:
    x = torch.tensor([10 ** dist.get_rank()], device=device)  # Each digit of a sum is one rank's.
    dist.all_reduce(x, group=group)
    return int(x.item())


def print_in_turn(line: str) -> None:
    for turn in range(dist.get_world_size()):
        if turn == dist.get_rank():
            print(f"rank {turn} {line}", flush=True)
        dist.barrier()


def main() -> None:
    device = init_distributed()
    mesh = make_grid(device)
    for name in ("local", "machine"):
        members, place = mesh[name].mesh.tolist(), mesh.get_local_rank(name)
        total = sum_over(mesh.get_group(name), device)
        print_in_turn(f"along {name} is number {place} of {members}, with the sum {total:04}")

    matrix = torch.arange(1, 17, device=device).view(4, 4)
    blocks = distribute_tensor(matrix, mesh, [Shard(0), Shard(1)])
    print_in_turn(f"holds {blocks.to_local().tolist()} of a {tuple(blocks.shape)} matrix")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
