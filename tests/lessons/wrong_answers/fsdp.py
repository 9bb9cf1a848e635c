"""Wrong norms of a sharded gradient."""


# %% Only this rank's shards are measured.
def whole_norm(shards, mesh):
    return flat(shards).norm()


# %% The ranks' norms are added, in place of their squares.
def whole_norm(shards, mesh):
    norm = flat(shards).norm()
    dist.all_reduce(norm, group=mesh.get_group("shard"))
    return norm


# %% The squares are averaged, as gradients would be.
def whole_norm(shards, mesh):
    squares = flat(shards).square().sum()
    dist.all_reduce(squares, group=mesh.get_group("shard"))
    return (squares / mesh["shard"].size()).sqrt()


# %% The sum runs along the mesh's first dimension, which in a hybrid mesh holds replicas.
def whole_norm(shards, mesh):
    squares = flat(shards).square().sum()
    dist.all_reduce(squares, group=mesh.get_group(0))
    return squares.sqrt()


# %% Shards are taken to have as many replicas as a weight has shards, as on a square mesh.
def whole_norm(shards, mesh):
    squares = flat(shards).square().sum()
    dist.all_reduce(squares)
    return (squares / (mesh["shard"].size() if mesh.ndim > 1 else 1)).sqrt()
