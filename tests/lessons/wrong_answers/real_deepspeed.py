"""More wrong answers to the exercise of real_deepspeed."""


# %% the shape is not restored
def gather_parameter(shard, shape):
    flat = shard.new_empty(len(shard) * dist.get_world_size())
    dist.all_gather_single(flat, shard)
    return flat[: shape.numel()]


# %% the padding is cut from the front
def gather_parameter(shard, shape):
    flat = shard.new_empty(len(shard) * dist.get_world_size())
    dist.all_gather_single(flat, shard)
    return flat[-shape.numel() :].view(shape)


# %% the pieces are interleaved
def gather_parameter(shard, shape):
    flat = shard.new_empty(len(shard) * dist.get_world_size())
    dist.all_gather_single(flat, shard)
    return flat.view(dist.get_world_size(), -1).T.flatten()[: shape.numel()].view(shape)


# %% only this rank's piece
def gather_parameter(shard, shape):
    return shard.repeat(dist.get_world_size())[: shape.numel()].view(shape)
