"""More wrong answers to the exercise of silent_bugs."""


# %% the right mean, and each rank's own deviation
def standardize(x):
    sums = torch.stack([x.sum(), x.new_tensor(x.numel())])
    dist.all_reduce(sums)
    return (x - sums[0] / sums[1]) / x.std(correction=0)


# %% every rank is taken to hold as many values as this one
def standardize(x):
    sums = torch.stack([x.sum(), x.square().sum()])
    dist.all_reduce(sums)
    mean, mean_square = sums / (len(x) * dist.get_world_size())
    return (x - mean) / (mean_square - mean**2).sqrt()


# %% the spread between the ranks' means is left out
def standardize(x):
    sums = torch.stack([x.sum(), (x - x.mean()).square().sum(), x.new_tensor(x.numel())])
    dist.all_reduce(sums)
    total, squares, count = sums
    return (x - total / count) / (squares / count).sqrt()


# %% all ranks' values come back
def standardize(x):
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, x.tolist())
    whole = x.new_tensor([value for share in shares for value in share])
    return (whole - whole.mean()) / whole.std(correction=0)
