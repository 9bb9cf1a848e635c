"""More wrong answers to the exercise of fault_tolerance."""


# %% the global generator is seeded
def noise(epoch, indices):
    rows = []
    for index in indices:
        torch.manual_seed(epoch * len(job.data) + index)
        rows.append(torch.randn(4))
    return torch.stack(rows)


# %% the sum of epoch and index is the seed
def noise(epoch, indices):
    seeded = [torch.Generator().manual_seed(epoch + index) for index in indices]
    return torch.stack([torch.randn(4, generator=generator) for generator in seeded])


# %% the rank is part of the seed
def noise(epoch, indices):
    generator = torch.Generator().manual_seed(1000 * dist.get_rank() + epoch)
    return torch.randn(len(job.data), 4, generator=generator)[indices]


# %% uniform numbers
def noise(epoch, indices):
    return torch.rand(len(job.data), 4, generator=torch.Generator().manual_seed(epoch))[indices]
