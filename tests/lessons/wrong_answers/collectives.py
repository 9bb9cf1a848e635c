"""More wrong answers to the exercise of collectives."""


# %% the softmax of the shard alone
def sharded_softmax(shard):
    return shard.softmax(dim=0) / N


# %% the largest scores are added up
def sharded_softmax(shard):
    exps = (shard - script.all_reduce(shard.max())).exp()
    return exps / script.all_reduce(exps.sum())


# %% rank 0's largest score is taken for the largest of all
def sharded_softmax(shard):
    exps = (shard - script.broadcast(shard.max())).exp()
    return exps / script.all_reduce(exps.sum())


# %% the whole vector is gathered
def sharded_softmax(shard):
    return script.all_gather(shard).softmax(dim=0).chunk(N)[dist.get_rank()]
