"""More wrong answers to the exercise of mixed_precision."""


# %% no scale at all
def mean_through_float16(gradient):
    total = gradient.half()
    dist.all_reduce(total)
    return total.float() / dist.get_world_size()


# %% rounded to float16, but sent as float32
def mean_through_float16(gradient):
    unit = gradient.abs().max()
    dist.all_reduce(unit, op=dist.ReduceOp.MAX)
    total = (gradient / unit).half().float()
    dist.all_reduce(total)
    return total / dist.get_world_size() * unit


# %% bfloat16 in place of a scale
def mean_through_float16(gradient):
    total = gradient.bfloat16()
    dist.all_reduce(total)
    return total.float() / dist.get_world_size()


# %% the largest element, not the largest magnitude
def mean_through_float16(gradient):
    unit = gradient.max().clamp(min=torch.finfo(torch.float32).tiny)
    dist.all_reduce(unit, op=dist.ReduceOp.MAX)
    total = (gradient / unit).half()
    dist.all_reduce(total)
    return total.float() / dist.get_world_size() * unit


# %% the sum, not the mean
def mean_through_float16(gradient):
    unit = gradient.abs().max()
    dist.all_reduce(unit, op=dist.ReduceOp.MAX)
    total = (gradient / unit).half()
    dist.all_reduce(total)
    return total.float() * unit
