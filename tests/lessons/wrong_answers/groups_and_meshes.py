"""More wrong answers to the exercise of groups_and_meshes."""


# %% all four ranks take part
def sharded_softmax(block, mesh):
    largest = block.amax(dim=1, keepdim=True)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    weights = (block - largest).exp()
    total = weights.sum(dim=1, keepdim=True)
    dist.all_reduce(total)
    return weights / total


# %% nothing is subtracted
def sharded_softmax(block, mesh):
    total = block.exp().sum(dim=1, keepdim=True)
    dist.all_reduce(total, group=mesh.get_group("local"))
    return block.exp() / total


# %% one maximum for all rows
def sharded_softmax(block, mesh):
    largest = block.max()
    dist.all_reduce(largest, dist.ReduceOp.MAX, group=mesh.get_group("local"))
    weights = (block - largest).exp()
    total = weights.sum(dim=1, keepdim=True)
    dist.all_reduce(total, group=mesh.get_group("local"))
    return weights / total


# %% the softmax of the block alone
def sharded_softmax(block, mesh):
    return block.softmax(dim=1) / 2
