"""Rehearse FSDP as one rank of many, with no devices, no other ranks and no weights.

python fsdp_rehearsal.py
"""

import warnings

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from model import Transformer, next_token_loss

RANKS, ROWS, LENGTH = 32, 2, 2048  # A rank's batch is ROWS passages of LENGTH tokens.
WIDTH, DEPTH, HEADS = 4096, 5, 32


def main() -> None:
    # FSDP warns of changing the logits in place, which nothing here does.
    warnings.filterwarnings("ignore", ".*returned a view tensor")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))  # Before the fake tensors: a mesh needs its values.
    with FakeTensorMode():
        model = Transformer(WIDTH, DEPTH, HEADS, LENGTH)
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
        for unit in [*model.blocks.values(), model]:
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        tokens = torch.zeros(ROWS, LENGTH, dtype=torch.int64)

        def step() -> None:
            next_token_loss(model(tokens).float(), tokens).backward()
            optimizer.step()
            optimizer.zero_grad()

        with CommDebugMode() as collectives:
            step()
        with FSDPMemTracker(model, optimizer) as memory:  # By now Adam has allocated its state.
            step()

    print(f"{sum(p.numel() for p in model.parameters()):,} parameters, as rank 0 of {RANKS}")
    for name, count in collectives.get_comm_counts().items():
        print(f"{count} calls of {name}")
    [peak] = memory.get_tracker_snapshot("peak").values()
    print(f"peak: {peak.pop('Total') / 1e9:.2f} GB")
    for kind, size in peak.items():
        if size:
            print(f"{size / 1e9:10.2f} GB  {kind.value}")


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
