"""Pipeline, tensor and sharded data parallelism at once, on a mesh of three dimensions.

torchrun --standalone --nproc-per-node 4 together.py
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler

from common import Report, divide, parse_flags
from data import make_data
from model import Transformer, next_token_loss

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed

# A block's first layers are split by their outputs, and its last by their inputs.
PLAN = {
    "attention.query": ColwiseParallel(),
    "attention.key": ColwiseParallel(),
    "attention.value": ColwiseParallel(),
    "attention.out": RowwiseParallel(),
    "mlp.up": ColwiseParallel(),
    "mlp.down": RowwiseParallel(),
}


def keep_stage(model: Transformer, stage: int, stages: int) -> None:
    """Delete the layers that belong to other stages."""
    each = divide(len(model.blocks), stages, "--depth")
    for name in list(model.blocks):
        if int(name) // each != stage:
            del model.blocks[name]
    if stage > 0:
        model.embed = torch.nn.Identity()
    if stage < stages - 1:
        model.norm = model.head = torch.nn.Identity()


def main() -> None:
    args = parse_flags(
        micro_batches=(4, "pieces of a batch: at least one for each stage"),
        pp=(2, "stages of the pipeline"),
        tp=(2, "ranks that split each matrix. Any more ranks split the batch"),
    )
    device = init_distributed()
    replicas = divide(dist.get_world_size(), args.pp * args.tp, "The number of ranks")
    shape, names = (args.pp, replicas, args.tp), ("pp", "dp", "tp")
    mesh = init_device_mesh(device.type, shape, mesh_dim_names=names)
    pp, dp, tp = (mesh[name] for name in names)
    torch.manual_seed(0)
    model = Transformer(args.width, args.depth, args.heads, args.length)
    keep_stage(model, pp.get_local_rank(), pp.size())
    divide(args.heads, tp.size(), "--heads")  # A rank takes whole heads.
    for block in model.blocks.values():
        parallelize_module(block, tp, PLAN)
    for module in [*model.blocks.values(), model]:
        fully_shard(module, mesh=dp, reshard_after_forward=False)  # Gather once a step.
    stage = PipelineStage(model, pp.get_local_rank(), pp.size(), device, group=pp.get_group())
    schedule = Schedule1F1B(stage, args.micro_batches, loss_fn=next_token_loss)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    data = make_data(args.steps_per_epoch * args.batch_size, args.length)
    sampler = DistributedSampler(data, num_replicas=dp.size(), rank=dp.get_local_rank())
    batch_size = divide(args.batch_size, dp.size(), "--batch-size")
    divide(batch_size, args.micro_batches, "A pipeline's batch")
    loader = DataLoader(data, batch_size, sampler=sampler)

    report = Report(args, device)
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        for x, y in loader:
            x, y = x.to(device), y.to(device)
            inputs, losses = [x] if stage.is_first else [], []
            schedule.step(*inputs, target=y, losses=losses, return_outputs=False)
            optimizer.step()
            optimizer.zero_grad()
            loss = sum(losses, torch.zeros((), device=device)).detach() / args.micro_batches
            dist.all_reduce(loss)  # Only the last stage has losses.
            report.step(loss / (dp.size() * tp.size()))
    report.finish()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
