"""More wrong answers to the exercise of hangs."""


# %% the padding stays in
def gather_uneven(values):
    padded = nn.functional.pad(values, (0, 3 - len(values)))
    pieces = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, padded)
    return torch.cat(pieces)


# %% a value marks the padding
def gather_uneven(values):
    padded = nn.functional.pad(values, (0, 3 - len(values)), value=-1)
    pieces = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, padded)
    joined = torch.cat(pieces)
    return joined[joined != -1]


# %% every piece is cut to this rank's length
def gather_uneven(values):
    padded = nn.functional.pad(values, (0, 3 - len(values)))
    pieces = [torch.empty_like(padded) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, padded)
    return torch.cat([piece[: len(values)] for piece in pieces])


# %% the result is always float32
def gather_uneven(values):
    lengths = torch.zeros(dist.get_world_size(), dtype=torch.int64, device=values.device)
    lengths[dist.get_rank()] = len(values)
    dist.all_reduce(lengths)
    joined = torch.zeros(int(lengths.sum()), device=values.device)
    start = int(lengths[: dist.get_rank()].sum())
    joined[start : start + len(values)] = values
    dist.all_reduce(joined)
    return joined
