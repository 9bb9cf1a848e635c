"""More wrong answers to the exercise of putting_it_together."""


# %% the first stage never hears of the loss
def mean_loss(total, tokens, mesh):
    sums = torch.tensor([total, tokens], device=current_device())
    dist.all_reduce(sums, group=mesh.get_group("dp"))
    return (sums[0] / sums[1].clamp(min=1)).item()


# %% each half of the batch keeps its own mean
def mean_loss(total, tokens, mesh):
    sums = torch.tensor([total, tokens], device=current_device())
    dist.all_reduce(sums, group=mesh.get_group("pp"))
    return (sums[0] / sums[1]).item()


# %% the mean of the halves' means
def mean_loss(total, tokens, mesh):
    mean = torch.tensor(total / max(tokens, 1), device=current_device())
    for name in ("dp", "pp"):
        dist.all_reduce(mean, group=mesh.get_group(name))
    return mean.item() / mesh["dp"].size()


# %% the copies along tp count in the total, but not in the tokens
def mean_loss(total, tokens, mesh):
    total, tokens = (torch.tensor(x, device=current_device()) for x in (total, tokens))
    dist.all_reduce(total)
    for name in ("dp", "pp"):
        dist.all_reduce(tokens, group=mesh.get_group(name))
    return (total / tokens).item()


# %% the second stage is taken for the last
def mean_loss(total, tokens, mesh):
    sums = torch.tensor([total, tokens], device=current_device())
    dist.all_reduce(sums, group=mesh.get_group("dp"))
    dist.broadcast(sums, group=mesh.get_group("pp"), group_src=1)
    return (sums[0] / sums[1]).item()
