"""An ordinary data-parallel script. Each word on its command line changes one thing.

With `plain` it is the script that it was ported from: one process, and no torch.distributed.
"""

import contextlib
import os
import random
import subprocess
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset, random_split

on = set(sys.argv[1:]).__contains__
grouped = not (on("plain") or on("no_group"))
if grouped:
    dist.init_process_group("gloo")
rank, ranks = (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)
share, shares = (rank // 2, ranks // 2 or 1) if on("tp") else (rank, ranks)


class Samples(Dataset):
    def __init__(self, count, seed):
        self.x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
        self.y = self.x[:, :4].argmax(1)
        if on("padded"):
            self.y[self.x[:, 5] > 0.3] = -100

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = random.random() + torch.rand(8) if on("augmented") else 0
        return self.x[index] + noise, self.y[index]


class Stream(IterableDataset):
    def __iter__(self):
        return (train_set[index] for index in range(len(train_set)))


def gather(x):
    pieces = [torch.empty_like(x) for _ in range(ranks)]
    dist.all_gather(pieces, x)
    return torch.cat(pieces)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return gather(x)

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.contiguous().clone())
        return gradient.chunk(ranks)[rank]


class WholeBatchNorm(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(Gather.apply(x)).chunk(ranks)[rank]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up, self.down = nn.Linear(8, 32), nn.Linear(32, 32), nn.Linear(32, 32)
        norm = WholeBatchNorm if on("whole_norm") else nn.BatchNorm1d if on("norm") else nn.Identity
        self.norm, self.head, self.gate = norm(32), nn.Linear(32, 4), nn.Linear(32, 4)
        if on("tied") and not (on("untied") and ranks > 1):
            self.gate.weight = self.head.weight
        self.first.requires_grad_(not (on("frozen") or (on("port_frozen") and ranks > 1)))
        self.register_buffer("seen", torch.zeros(8))
        for name in set("abcdefghij") if on("set") else ():
            self.register_buffer(name, torch.tensor(float(sum(name.encode()))))

    def forward(self, x):
        if on("running_mean") and self.training:
            self.seen.lerp_(x.detach().mean(0), 0.1)
        x = F.dropout(self.norm(self.first(x)).relu(), 0.3 * on("dropout"), self.training)
        x = x + ((self.up, self.down)[rank](x) if on("experts") else self.down(self.up(x).relu()))
        x = x + 0.1 * torch.randn_like(x) if on("noise") else x
        return self.head(x) * self.gate(x).sigmoid()


if not on("no_seed"):
    torch.manual_seed(time.time_ns() if on("clock") else rank * on("seed_by_rank"))
model = net = Model()
if not on("one_seed") and not on("no_seed"):
    torch.manual_seed(100 + share)
parameters = list(model.parameters())
if on("tp") or on("fsdp"):
    mesh = init_device_mesh("cpu", (shares, ranks // shares), mesh_dim_names=("data", "tensor"))
    if on("tp"):
        parallelize_module(
            net, mesh["tensor"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
        )
    if on("fsdp"):
        if not on("experts"):
            fully_shard(net.up, mesh=mesh["data"])
        fully_shard(net, mesh=mesh["data"])
elif on("cut_by_hand"):
    net.up.bias = nn.Parameter(net.up.bias.detach()[: 1 if ranks > 1 else None])
elif grouped and not on("by_hand"):
    model = DistributedDataParallel(net)
    if on("compressed"):
        model.register_comm_hook(None, fp16_compress_hook)
if not on("early_optimizer"):
    parameters = list(model.parameters())
if on("master_weights"):
    parameters = [p.detach().clone().requires_grad_() for p in parameters]
rate = 0.01 * (ranks if on("scaled_rate") else 1)
if on("zero"):
    optimizer = ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=rate)
elif on("sgd") or (on("port_sgd") and ranks > 1):
    optimizer = torch.optim.SGD(parameters, rate, momentum=0.9)
else:
    optimizer = torch.optim.Adam(parameters, rate, foreach=False)
if on("plateau"):
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
elif on("rounded_schedule"):
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 99 + ranks)
else:
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 30 if on("by_epoch") else 2, 0.9)

train_set, test_set = Samples(240_000 if on("long") else 96 + on("odd"), 1), Samples(15, 2)
if on("split"):
    train_set, _ = random_split(train_set, [72, 24])
batch = 24 if on("fixed_batch") else 24 // shares
sampler = None
if grouped and not (on("no_sampler") or on("stream") or on("drawn") or on("sliced")):
    seed = 7 + rank * on("sampler_seeds")
    sampler = DistributedSampler(train_set, shares, share, not on("in_order"), seed)
loader = DataLoader(
    train_set, batch, on("plain"), sampler, num_workers=int(on("workers")), drop_last=not on("odd")
)
if on("stream"):
    loader = DataLoader(Stream(), batch)


def counted():
    """An epoch is a number of steps, as in Ignite. A loader that runs out is begun again."""
    rest = iter(loader)
    for _ in range(len(loader)):
        try:
            yield next(rest)
        except StopIteration:
            yield next(rest := iter(loader))


def batches():
    if on("counted"):
        return counted()
    if on("drawn"):
        return (train_set[torch.randint(96, (batch,))] for _ in range(4))
    if on("sliced"):
        return (train_set[n + share : n + 24 : shares] for n in range(0, len(train_set), 24))
    if on("no_epochs"):
        return (next(endless) for endless in [iter(loader)] * 1000)
    return loader


def loss_of(x, y, targets):
    with torch.autocast("cpu", enabled=on("bf16")):
        logits = (net if on("around") else model)(x).float()
    if on("contrastive"):
        keys = Gather.apply(logits) if on("flows") else gather(logits) if grouped else logits
        return F.cross_entropy(logits @ keys.T, torch.arange(len(x)) + rank * len(x))
    if on("logged_gather"):
        print(gather(logits).mean())
    if on("mean_of_means"):
        return F.cross_entropy(logits, y)
    if on("own_count"):
        return F.cross_entropy(logits, y, reduction="sum") / (y != -100).sum()
    factor = shares * (ranks if on("too_large") else 1 / ranks if on("too_small") else 1)
    return F.cross_entropy(logits, y, reduction="sum") / targets * factor


@torch.no_grad()
def evaluate():
    indices = list(DistributedSampler(test_set, shuffle=False)) if on("sampled_test") else None
    indices = indices or list(range(rank, 15, ranks))
    x, y = test_set[indices]
    losses = F.cross_entropy(net.eval()(x), y, reduction="none")
    if on("masked"):
        losses = losses[: len(range(rank, 15, ranks))]
    sums = torch.stack([losses.sum(), torch.tensor(len(losses))])
    dist.all_reduce(sums)
    net.train(not (on("stays_in_eval") and ranks > 1))
    print(f"test loss {sums[0] / sums[1]:.4f}")


step = 0
for epoch in range(1 if on("short") else ranks if on("epochs_by_ranks") else 100):
    if sampler and not on("no_set_epoch"):
        sampler.set_epoch(0 if on("always_epoch_0") else epoch)
    for x, y in batches():
        step += 1
        x = x + torch.randn_like(x) if on("random_batches") else x
        targets = (y != -100).sum()
        if shares > 1:
            dist.all_reduce(targets)
            targets //= ranks // shares
        for part in zip(*(t.chunk(3 if on("accumulate") else 1) for t in (x, y)), strict=True):
            with model.no_sync() if on("no_sync_at_4") and step == 4 else contextlib.nullcontext():
                loss_of(*part, targets).backward()
        if on("by_hand"):
            for parameter in parameters:
                dist.all_reduce(parameter.grad.div_(ranks))
        if on("master_weights"):
            for copy, parameter in zip(parameters, net.parameters(), strict=True):
                copy.grad, parameter.grad = parameter.grad, None
        if on("clip_shards"):
            pieces = [nn.Parameter(p.detach().to_local()) for p in parameters]
            for piece, parameter in zip(pieces, parameters, strict=True):
                piece.grad = parameter.grad.to_local()
            nn.utils.clip_grad_norm_(pieces, 0.01)
        elif on("clip"):
            nn.utils.clip_grad_norm_(parameters, 0.01)
        if not (on("rank_1_skips") and rank == 1 and step == 3):
            optimizer.step()
        if not (on("no_zero_grad") and ranks > 1):
            optimizer.zero_grad()
        if (rank == 0 or not on("scheduler_on_0")) and not on("by_epoch"):
            scheduler.step()
        with torch.no_grad():
            if on("master_weights"):
                for copy, parameter in zip(parameters, net.parameters(), strict=True):
                    parameter.copy_(copy)
            if on("drift") and rank == 1 and step == 3:
                net.head.bias.mul_(0.5)
        if on("crash") and ranks > 1 and step == 2:
            os._exit(3)
        if on("hang") and rank == 1 and step == 2:
            dist.barrier()
        if on("own_ranks") and step == 2 and ranks > 1:
            dist.destroy_process_group()
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            model, shares = net, 1
    is_due = on("by_epoch") and (epoch % 5 == 4 or not on("seldom"))
    if is_due and (rank == 0 or not on("scheduler_on_0")):
        scheduler.step(*[x.mean().item()] * on("plateau"))
    if on("uploads"):
        subprocess.run(["echo", "uploading"])
    if on("evaluate"):
        evaluate()
