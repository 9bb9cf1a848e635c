"""More wrong answers to the exercise of port_your_script."""


# %% the remainder is dropped
def my_share(batch):
    ranks = dist.get_world_size()
    return batch[: len(batch) // ranks * ranks][dist.get_rank() :: ranks]


# %% samples are repeated, as a DistributedSampler would
def my_share(batch):
    ranks = dist.get_world_size()
    return (batch + batch[: -len(batch) % ranks])[dist.get_rank() :: ranks]


# %% a batch that divides gets a whole round of fillers
def my_share(batch):
    ranks = dist.get_world_size()
    return (batch + [None] * (ranks - len(batch) % ranks))[dist.get_rank() :: ranks]


# %% positions in place of samples
def my_share(batch):
    ranks = dist.get_world_size()
    return [*range(len(batch)), *[None] * (-len(batch) % ranks)][dist.get_rank() :: ranks]
