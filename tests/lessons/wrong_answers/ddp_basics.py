"""More wrong answers to the exercise of ddp_basics."""


# %% only the last parameter
def replicas_agree(model):
    mine = list(model.parameters())[-1].detach()
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, mine)
    return all(torch.equal(mine, other) for other in everyones)


# %% only the sum of the weights
def replicas_agree(model):
    mine = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().double().sum().item()
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, mine)
    return len(set(everyones)) == 1


# %% close is taken for equal
def replicas_agree(model):
    mine = nn.utils.parameters_to_vector(model.parameters()).detach()
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, mine)
    return all(torch.allclose(mine, other) for other in everyones)


# %% the broadcast overwrites the model
def replicas_agree(model):
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    for parameter in model.parameters():
        dist.broadcast(parameter.detach(), src=0)
    differences = (before != nn.utils.parameters_to_vector(model.parameters())).sum()
    dist.all_reduce(differences)
    return differences.item() == 0


# %% each rank compares with the mean, which on three ranks is rounded
def replicas_agree(model):
    mine = nn.utils.parameters_to_vector(model.parameters()).detach()
    total = mine.clone()
    dist.all_reduce(total)
    return torch.equal(mine, total / dist.get_world_size())


# %% each rank compares with the next one alone, which on two ranks is everyone
def replicas_agree(model):
    mine = nn.utils.parameters_to_vector(model.parameters()).detach()
    everyones = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyones, mine)
    return torch.equal(mine, everyones[(dist.get_rank() + 1) % len(everyones)])
