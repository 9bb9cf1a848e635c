"""More wrong answers to the exercise of context_parallel."""


# %% each rank subtracts its own largest score
def attend_to_past(q, k, v):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    sums = torch.cat([weights @ v, weights.sum(-1, keepdim=True)], dim=-1)
    dist.all_reduce(sums)
    return sums[..., :-1] / sums[..., -1:]


# %% nothing is subtracted, so large scores overflow
def attend_to_past(q, k, v):
    weights = (q @ k.mT / q.shape[-1] ** 0.5).exp()
    sums = torch.cat([weights @ v, weights.sum(-1, keepdim=True)], dim=-1)
    dist.all_reduce(sums)
    return sums[..., :-1] / sums[..., -1:]


# %% one largest score for all heads, so the other heads underflow
def attend_to_past(q, k, v):
    scores = q @ k.mT / q.shape[-1] ** 0.5
    largest = scores.max()
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    weights = (scores - largest).exp()
    sums = torch.cat([weights @ v, weights.sum(-1, keepdim=True)], dim=-1)
    dist.all_reduce(sums)
    return sums[..., :-1] / sums[..., -1:]


# %% the keys and values are gathered
def attend_to_past(q, k, v):
    mine = torch.stack([k, v])
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, mine)
    return scaled_dot_product_attention(q, *torch.cat(everyones, dim=3))
