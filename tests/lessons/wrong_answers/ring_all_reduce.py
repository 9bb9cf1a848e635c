"""Wrong butterflies."""


# %% The sum goes into a new tensor, and x stays as it was.
def butterfly_all_reduce(x, swap=exchange):
    for digit in range(int(math.log2(dist.get_world_size()))):
        partner, incoming = dist.get_rank() ^ 2**digit, torch.empty_like(x)
        swap(x, partner, incoming, partner)
        x = x + incoming


# %% Each rank sends its own vector every time, in place of its subtotal.
def butterfly_all_reduce(x, swap=exchange):
    own, incoming = x.clone(), torch.empty_like(x)
    for digit in range(int(math.log2(dist.get_world_size()))):
        partner = dist.get_rank() ^ 2**digit
        swap(own, partner, incoming, partner)
        x += incoming


# %% Every rank swaps with every other: the right sum, in too many steps.
def butterfly_all_reduce(x, swap=exchange):
    own, incoming = x.clone(), torch.empty_like(x)
    for step in range(1, dist.get_world_size()):
        partner = dist.get_rank() ^ step
        swap(own, partner, incoming, partner)
        x += incoming


# %% The step's number picks the partner, in place of its binary digit: right up to four ranks.
def butterfly_all_reduce(x, swap=exchange):
    incoming = torch.empty_like(x)
    for step in range(1, int(math.log2(dist.get_world_size())) + 1):
        partner = dist.get_rank() ^ step
        swap(x, partner, incoming, partner)
        x += incoming
