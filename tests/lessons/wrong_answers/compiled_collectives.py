"""More wrong answers to the exercise of compiled_collectives."""


# %% a branch on the norm breaks the graph
def clip(shard, limit):
    norm = funcol.all_reduce(shard.square().sum(), "sum", dist.group.WORLD).sqrt()
    return shard * limit / norm if norm > limit else shard


# %% the norms are added, not their squares
def clip(shard, limit):
    norm = funcol.all_reduce(shard.norm(), "sum", dist.group.WORLD)
    return shard * (limit / norm).clamp(max=1.0)


# %% a small gradient is scaled up
def clip(shard, limit):
    squares = funcol.all_reduce(shard.square().sum(), "sum", dist.group.WORLD)
    return shard * limit / squares.sqrt()


# %% the norm becomes one, whatever the limit
def clip(shard, limit):
    norm = funcol.all_reduce(shard.square().sum(), "sum", dist.group.WORLD).sqrt()
    return torch.where(norm > limit, shard / norm, shard)
