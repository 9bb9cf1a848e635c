"""More wrong answers to the exercise of zero_from_scratch."""


# %% a slice of an all-reduce keeps the whole alive
def scatter_mean(vector):
    padded = F.pad(vector, (0, -len(vector) % N))
    dist.all_reduce(padded)
    return (padded / N).chunk(N)[dist.get_rank()]


def gather_whole(shard, length):
    padded = shard.new_empty(len(shard) * N)
    dist.all_gather_single(padded, shard)
    return padded[:length]


# %% the sum, not the mean
def scatter_mean(vector):
    padded = F.pad(vector, (0, -len(vector) % N))
    shard = vector.new_empty(len(padded) // N)
    dist.reduce_scatter_single(shard, padded)
    return shard


def gather_whole(shard, length):
    padded = shard.new_empty(len(shard) * N)
    dist.all_gather_single(padded, shard)
    return padded[:length]


# %% the padding stays on
def scatter_mean(vector):
    padded = F.pad(vector, (0, -len(vector) % N))
    shard = vector.new_empty(len(padded) // N)
    dist.reduce_scatter_single(shard, padded)
    return shard / N


def gather_whole(shard, length):
    padded = shard.new_empty(len(shard) * N)
    dist.all_gather_single(padded, shard)
    return padded[:]


# %% padded at the front
def scatter_mean(vector):
    padded = F.pad(vector, (-len(vector) % N, 0))
    shard = vector.new_empty(len(padded) // N)
    dist.reduce_scatter_single(shard, padded)
    return shard / N


def gather_whole(shard, length):
    padded = shard.new_empty(len(shard) * N)
    dist.all_gather_single(padded, shard)
    return padded[-length:]
