"""More wrong answers to the exercise of slow_jobs."""


# %% each rank's own figure
def job_mfu(flops, seconds, peak):
    return flops / seconds / peak


# %% the seconds are added up, so waiting is free
def job_mfu(flops, seconds, peak):
    sums = torch.tensor([flops, seconds], device=current_device())
    dist.all_reduce(sums)
    return (sums[0] / sums[1]).item() / peak


# %% all ranks' operations against one device's peak
def job_mfu(flops, seconds, peak):
    steps = [None] * dist.get_world_size()
    dist.all_gather_object(steps, (flops, seconds))
    return sum(f for f, _ in steps) / max(s for _, s in steps) / peak


# %% the rank with the most operations is taken for the slowest
def job_mfu(flops, seconds, peak):
    steps = [None] * dist.get_world_size()
    dist.all_gather_object(steps, (flops, seconds))
    return sum(f for f, _ in steps) / max(steps)[1] / (len(steps) * peak)
