"""More wrong answers to the exercise of less_communication."""


# %% two bytes for each number
def average_in_int8(x):
    halves = x.half()
    dist.all_reduce(halves)
    return halves.float() / dist.get_world_size()


# %% each rank uses the whole range, so the sum overflows
def average_in_int8(x):
    largest = x.abs().max()
    dist.all_reduce(largest, op=dist.ReduceOp.MAX)
    counts = (x * 127 / largest).round().to(torch.int8)
    dist.all_reduce(counts)
    return counts * (largest / 127) / dist.get_world_size()


# %% a fixed unit, which suits only one size of number
def average_in_int8(x):
    counts = (x / 0.08).round().to(torch.int8)
    dist.all_reduce(counts)
    return counts * 0.08 / dist.get_world_size()


# %% nothing is sent
def average_in_int8(x):
    return x


# %% each rank uses half of the range, so the sum of three overflows
def average_in_int8(x):
    largest = x.abs().max()
    dist.all_reduce(largest, op=dist.ReduceOp.MAX)
    counts = (x * 63 / largest).round().to(torch.int8)
    dist.all_reduce(counts)
    return counts * (largest / 63) / dist.get_world_size()
