"""More wrong answers to the exercise of devices."""


# %% the rank is taken for the local rank
def find_local_rank(machine):
    return dist.get_rank()


# %% all the other ranks on the machine are counted, not only the lower ones
def find_local_rank(machine):
    counts = torch.zeros(2, device=current_device())
    counts[machine] = 1
    dist.all_reduce(counts)
    return int(counts[machine]) - 1


# %% the table is never shared
def find_local_rank(machine):
    machines = torch.zeros(dist.get_world_size(), device=current_device())
    machines[dist.get_rank()] = machine
    return int((machines[: dist.get_rank()] == machine).sum())


# %% a machine's ranks are taken to be consecutive
def find_local_rank(machine):
    machines = torch.zeros(dist.get_world_size(), device=current_device())
    machines[dist.get_rank()] = machine
    dist.all_reduce(machines)
    return dist.get_rank() - machines.tolist().index(machine)
