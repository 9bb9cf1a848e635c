"""More wrong answers to the exercise of frameworks."""


# %% the repeats stay
def gather_samples(batches, size):
    parts = []
    for batch in batches:
        parts += [torch.empty_like(batch) for _ in range(N)]
        dist.all_gather(parts[-N:], batch)
    return torch.cat(parts)


# %% equal samples are taken for repeats
def gather_samples(batches, size):
    parts = []
    for batch in batches:
        parts += [torch.empty_like(batch) for _ in range(N)]
        dist.all_gather(parts[-N:], batch)
    return torch.tensor(list(dict.fromkeys(torch.cat(parts).tolist())))


# %% samples are taken to be dealt one at a time
def gather_samples(batches, size):
    mine = torch.cat(batches)
    parts = [torch.empty_like(mine) for _ in range(N)]
    dist.all_gather(parts, mine)
    return torch.stack(parts, dim=1).flatten()[:size]


# %% with no repeats to cut, everything is cut
def gather_samples(batches, size):
    parts = []
    for batch in batches:
        parts += [torch.empty_like(batch) for _ in range(N)]
        dist.all_gather(parts[-N:], batch)
    everything = torch.cat(parts)
    return everything[: -(len(everything) - size)]
