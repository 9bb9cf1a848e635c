"""Wrong ways to tie the gradients of the first and the last stage."""


# %% The last rank's gradient overwrites the first's.
def tie_gradients(gradient):
    ends = dist.new_group([0, N - 1])
    if gradient is not None:
        dist.broadcast(gradient, src=N - 1, group=ends)


# %% The sum goes into a copy.
def tie_gradients(gradient):
    ends = dist.new_group([0, N - 1])
    if gradient is not None:
        dist.all_reduce(gradient.clone(), group=ends)


# %% Only the first rank gets the sum.
def tie_gradients(gradient):
    if dist.get_rank() == N - 1:
        dist.send(gradient, dst=0)
    elif dist.get_rank() == 0:
        dist.recv(other := torch.empty_like(gradient), src=N - 1)
        gradient += other
