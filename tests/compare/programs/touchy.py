"""Sound ports of models that make much of rounding: touchy.py MODEL PRECISION SEED [WRONG_BY]."""

import sys

import torch
import torch.distributed as dist
from torch import nn

kind, precision, seed, wrong_by = *sys.argv[1:3], int(sys.argv[3]), float([*sys.argv, 0][4])
dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(seed)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(48, 4), nn.Linear(48, 4 * 48)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        weight, chosen = self.router(x).softmax(-1).max(-1)
        outputs = self.experts(x).unflatten(-1, (4, 48))
        picked = outputs.take_along_dim(chosen[..., None, None], -2).squeeze(-2)
        return x + self.scale * weight[..., None] * picked.relu()


def convolution(channels):
    return nn.Conv2d(channels, 16, 3, padding=1), nn.GroupNorm(16, 16), nn.ReLU(), nn.MaxPool2d(2)


def attention():
    return nn.TransformerEncoderLayer(48, 4, 96, 0.0, batch_first=True)


shape, layers = {
    "convolutions": ((3, 16, 16), lambda: [*convolution(3), *convolution(16), nn.Flatten()]),
    "attention": ((8, 48), lambda: [attention(), attention(), attention(), nn.Flatten()]),
    "experts": ((8, 48), lambda: [Experts(), Experts(), nn.Flatten()]),
    "scalar": ((48,), lambda: [nn.Linear(48, 8), nn.PReLU(), nn.Linear(8, 1), nn.Tanh()]),
}[kind]
model = nn.Sequential(*layers())
model.append(nn.Linear(model(torch.zeros(1, *shape)).shape[1], 5))
dtype = torch.bfloat16 if precision == "pure" else torch.float32
model = nn.parallel.DistributedDataParallel(model.to(dtype))
optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
for x, y in zip(torch.randn(10, 30, *shape), torch.randint(5, (10, 30)), strict=True):
    with torch.autocast("cpu", enabled=precision == "autocast"):
        logits = model(x[rank::ranks].to(dtype))
    loss = nn.functional.cross_entropy(logits.float(), y[rank::ranks])
    (loss * (1 + wrong_by * (rank == 1))).backward()
    optimizer.step()
    optimizer.zero_grad()
