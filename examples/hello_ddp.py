"""A whole DDP program, in plain PyTorch, for the CPU or any accelerator.

If the command stalls, this machine's name may not resolve: add --local-addr 127.0.0.1 to torchrun.

torchrun --standalone --nproc-per-node 2 hello_ddp.py
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would keep the group's threads alive at exit.
from torch.nn.parallel import DistributedDataParallel


def setup() -> torch.device:
    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device("cpu")
    if accelerator is not None and torch.accelerator.device_count() >= local_size:
        backend = dist.get_default_backend_for_device(accelerator)
        # Apple's GPUs have no backend of their own, and Windows has no NCCL.
        if backend != "gloo" and dist.is_backend_available(backend):
            device = torch.device(accelerator.type, local_rank)
            torch.accelerator.set_device_index(local_rank)  # Bind first, then make the group.
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, device_id=None if device.type == "cpu" else device)
    return device


def train(device: torch.device) -> None:
    torch.manual_seed(dist.get_rank())  # Each rank draws data of its own.
    model = torch.nn.Linear(10, 1).to(device)
    ddp = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(ddp.parameters(), lr=0.1)
    for x in torch.randn(5, 8, 10).to(device):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(ddp(x), x.sum(dim=1, keepdim=True)).backward()
        optimizer.step()
    who = f"rank {dist.get_rank()}, on {device} with {dist.get_backend()}"
    # In one piece, or two ranks' lines could run into each other.
    print(f"{who}: the weights add up to {model.weight.sum():.2f}\n", end="")


if __name__ == "__main__":
    train(setup())
    dist.barrier()  # No rank leaves while another still needs it.
    dist.destroy_process_group()
