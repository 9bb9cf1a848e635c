"""Pipeline parallelism: each rank has some of the layers, and passes activations on.

torchrun --standalone --nproc-per-node 2 pipeline_parallel.py
"""

import torch
import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.utils.data import DataLoader, DistributedSampler

from common import Report, divide, parse_flags
from data import make_data
from model import Transformer, next_token_loss

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed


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
    args = parse_flags(micro_batches=(4, "pieces of a batch: at least one for each stage"))
    device = init_distributed()
    torch.manual_seed(0)
    model = Transformer(args.width, args.depth, args.heads, args.length)
    keep_stage(model, dist.get_rank(), dist.get_world_size())
    model.to(device)
    stage = PipelineStage(model, dist.get_rank(), dist.get_world_size(), device)
    schedule = Schedule1F1B(stage, args.micro_batches, loss_fn=next_token_loss)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)

    data = make_data(args.steps_per_epoch * args.batch_size, args.length)
    sampler = DistributedSampler(data, num_replicas=1, rank=0)  # The same data for all
    batch_size = args.batch_size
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
            report.step(loss)
    report.finish()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
