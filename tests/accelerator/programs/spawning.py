"""Start workers as PyTorch's DDP tutorial does: first as they are, then as the error advises."""

import os
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from everyrank import init_distributed


def worker(rank, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    try:
        init_distributed()
    except RuntimeError as error:
        os.write(2, f"{error}\n".encode())
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    init_distributed()
    dist.all_reduce(total := torch.tensor(rank + 1))
    os.write(1, f"rank {dist.get_rank()}: {total}\n".encode())
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.start_processes(worker, (sys.argv[1],), nprocs=2, start_method=sys.argv[2])
