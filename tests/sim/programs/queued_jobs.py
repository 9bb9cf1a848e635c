"""Watched programs on a backend that only queues. A line that ends in `# here` must be shown."""

import time

import torch
import torch.distributed as dist
from forked_jobs import job, join
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

LEFT = "the job is not ended"


def start(rank, backend="simccl"):
    torch.accelerator.set_device_index(rank)
    join(backend, device_id=torch.device("sim", rank))
    return torch.ones(1, device="sim")


def until_reported():
    while "No progress" not in open("0.txt").read():  # noqa: SIM115
        time.sleep(0.2)


@job(waits_for=(0,), until=LEFT)
def crossed_groups(rank):
    x = start(rank)
    groups = dist.new_group(), dist.new_group()
    for group in groups:
        dist.all_reduce(x, group=group)
    x.item()
    dist.all_reduce(x, group=groups[rank])  # here
    print(x.item())


@job()
def other_reduction(rank):
    x = start(rank)
    dist.all_reduce(x, [dist.ReduceOp.SUM, dist.ReduceOp.MAX][rank])  # here
    for _ in range(40):  # Calls are compared a moment after they were made.
        dist.all_reduce(x := torch.ones(1, device="sim"))
        time.sleep(0.05)
    print("total", x.item())


@job(waits_for=(0,), until=LEFT)
def split_on_one_rank(rank):
    x = start(rank)
    if rank == 0:
        dist.split_group(split_ranks=[[0, 1]])  # here
    dist.barrier()
    print(x.item())


@job(stall=2)
def slow_peer(rank):
    x = start(rank)
    if rank:
        until_reported()
    dist.all_reduce(x, async_op=True).wait()  # here
    print("total", x.item())


@job(stall=2)
def finished_long_ago(rank):
    dist.all_reduce(x := start(rank))
    until_reported()
    print("total", x.item())


@job(stall=4)
def host_is_free_behind_its_device(rank):
    x = start(rank, "cpu:gloo,sim:simccl")
    if rank == 0:
        dist.all_reduce(x)
        time.sleep(8)
        dist.all_reduce(torch.ones(2))
    else:
        dist.all_reduce(torch.ones(2))
        dist.all_reduce(x)
    print("total", x.item())


@job(size=4)
def hybrid_sharding(rank):
    x = start(rank)
    mesh = init_device_mesh("sim", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = fully_shard(torch.nn.Linear(1, 4, device="sim"), mesh=mesh)
    for _ in range(3):
        model(x).sum().backward()
    dist.all_reduce(x)
    print("total", x.item() / 2)
    dist.destroy_process_group()
