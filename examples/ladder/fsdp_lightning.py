"""fsdp.py in Lightning, which runs the loop and deals out the data. It needs that package.

torchrun --standalone --nproc-per-node 2 fsdp_lightning.py
"""

import argparse
import os

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader

from common import Report, divide, parse_flags, say
from data import make_data
from model import Transformer, next_token_loss

try:
    from accelerator import init_distributed  # your own copy, beside this file
except ImportError:
    from everyrank import init_distributed


class Module(lightning.LightningModule):
    def __init__(self, args: argparse.Namespace, report: Report) -> None:
        super().__init__()
        self.model = Transformer(args.width, args.depth, args.heads, args.length)
        self.lr, self.report = args.lr, report

    def configure_model(self) -> None:
        assert self.device_mesh, "only ModelParallelStrategy makes a mesh"
        for unit in (*self.model.blocks.values(), self.model):
            fully_shard(unit, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        x, y = batch
        loss = next_token_loss(self.model(x), y)
        self.report.step(self.trainer.strategy.reduce(loss.detach().clone()))  # The ranks' mean
        return loss


def main() -> None:
    args = parse_flags()
    # Lightning doesn't know every accelerator that PyTorch does.
    device = init_distributed(None if CUDAAccelerator.is_available() else "cpu")
    ranks, local_ranks = dist.get_world_size(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    torch.manual_seed(0)
    module = Module(args, Report(args, device))

    data = make_data(args.steps_per_epoch * args.batch_size, args.length)
    loader = DataLoader(data, divide(args.batch_size, ranks, "--batch-size"))

    trainer = lightning.Trainer(
        accelerator=device.type,
        devices=local_ranks,
        num_nodes=ranks // local_ranks,
        strategy=ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
        max_epochs=args.epochs,
        barebones=True,  # No logs, checkpoints or progress bar
    )
    trainer.fit(module, loader)
    shards = [each.to_local() for each in module.parameters() if isinstance(each, DTensor)]
    held, whole = (sum(map(torch.numel, each)) for each in (shards, module.parameters()))
    say(f"rank 0 holds {held:,} of the {whole:,} weights")
    dist.barrier()  # No rank exits while a collective is under way.


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
