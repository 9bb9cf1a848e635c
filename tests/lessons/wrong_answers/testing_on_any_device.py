"""More wrong answers to the exercise of testing_on_any_device."""


# %% the same value on every rank
def assert_global_mean(mean, device):
    assert mean(torch.ones(dist.get_rank() + 1, device=device)).item() == 1


# %% only rank 0 asserts
def assert_global_mean(mean, device):
    shares = [torch.arange(r + 1.0, device=device) for r in range(dist.get_world_size())]
    result = mean(shares[dist.get_rank()])
    if dist.get_rank() == 0:
        torch.testing.assert_close(result, torch.cat(shares).mean())


# %% the ranks only have to agree
def assert_global_mean(mean, device):
    result = mean(torch.arange(dist.get_rank() + 1.0, device=device))
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, result.item())
    assert len(set(everyones)) == 1


# %% the rank's own mean is expected
def assert_global_mean(mean, device):
    mine = torch.arange(dist.get_rank() + 1.0, device=device)
    torch.testing.assert_close(mean(mine), mine.mean())
