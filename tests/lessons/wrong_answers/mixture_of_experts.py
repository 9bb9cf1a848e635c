"""More wrong answers to the exercise of mixture_of_experts."""


# %% as many are taken to be coming as going
def send_tokens(tokens, destination):
    in_order = tokens[destination.argsort(stable=True)]
    return script.exchange(in_order[: len(tokens) // N * N])


# %% nothing is sent
def send_tokens(tokens, destination):
    return tokens[destination == dist.get_rank()]


# %% a sort that reverses each rank's tokens
def send_tokens(tokens, destination):
    going = torch.bincount(destination, minlength=N)
    coming = script.exchange(going).tolist()
    received = tokens.new_empty(sum(coming), tokens.shape[1])
    in_order = tokens[destination.argsort(stable=True, descending=True).flip(0)]
    dist.all_to_all_single(received, in_order, coming, going.tolist())
    return received


# %% every token goes to every rank
def send_tokens(tokens, destination):
    everyones = tokens.new_empty(N * len(tokens), tokens.shape[1])
    destinations = destination.new_empty(N * len(tokens))
    dist.all_gather_single(everyones, tokens)
    dist.all_gather_single(destinations, destination)
    return everyones[destinations == dist.get_rank()]
