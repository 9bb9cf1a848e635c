"""More wrong answers to the exercise of batch_size."""


# %% each rank returns its own distance from the mean
def gradient_noise(ddp, x, y):
    with ddp.no_sync():
        mse_loss(ddp(x), y).backward()
    mine = gradient_of(ddp)
    mean = mine / dist.get_world_size()
    dist.all_reduce(mean)
    return ((mine - mean).square().sum() / mean.square().sum()).item()


# %% the sum of the gradients is taken for their mean
def gradient_noise(ddp, x, y):
    with ddp.no_sync():
        mse_loss(ddp(x), y).backward()
    mine, mean = gradient_of(ddp), gradient_of(ddp)
    dist.all_reduce(mean)
    scatter = (mine - mean).square().sum() / dist.get_world_size()
    dist.all_reduce(scatter)
    return (scatter / mean.square().sum()).item()


# %% only the backward pass is inside no_sync
def gradient_noise(ddp, x, y):
    loss = mse_loss(ddp(x), y)
    with ddp.no_sync():
        loss.backward()
    each = [gradient_of(ddp) for _ in range(dist.get_world_size())]
    dist.all_gather(each, gradient_of(ddp))
    each = torch.stack(each).cpu()
    return (each.var(dim=0, correction=0).sum() / each.mean(dim=0).square().sum()).item()


# %% the scatter of the gradients' norms
def gradient_noise(ddp, x, y):
    with ddp.no_sync():
        mse_loss(ddp(x), y).backward()
    norms = x.new_empty(dist.get_world_size())
    dist.all_gather_single(norms, gradient_of(ddp).norm().view(1))
    return (norms.cpu().var(correction=0) / norms.cpu().mean().square()).item()
