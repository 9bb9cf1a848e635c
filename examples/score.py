"""Score a data set on several ranks: a CUDA-only script, ported to run on any device.

torchrun --standalone --nproc-per-node 3 score.py
"""

import torch
import torch.distributed as dist
from hello_ddp import setup


def score(data: torch.Tensor, weights: torch.Tensor) -> float:
    device = setup()  # 1 and 2
    rank, world_size = dist.get_rank(), dist.get_world_size()
    share = data[rank::world_size].to(device)  # 3
    with torch.autocast(device.type, dtype=torch.bfloat16):  # 4
        scores = share @ weights.to(device)  # 5
    assert scores.dtype == torch.bfloat16
    total = scores.float().sum()
    dist.all_reduce(total)
    if device.type != "cpu":
        torch.accelerator.synchronize()  # 6
    dist.barrier()
    dist.destroy_process_group()
    return total.item()


if __name__ == "__main__":
    torch.manual_seed(0)
    data = torch.randint(0, 4, (100, 8)).float()  # (rows, features)
    weights = torch.randint(-2, 3, (8, 1)).float()
    together, alone = score(data, weights), (data @ weights).sum().item()
    # In one piece, or two ranks' lines could run into each other.
    print(f"the ranks' total: {together}, one process's: {alone}\n", end="")
