"""More wrong answers to the exercise of multi_node."""


# %% each rank trusts its own disk
def step_to_resume(mine):
    return max(mine, default=None)


# %% rank 0 decides from its own disk
def step_to_resume(mine):
    choice = [max(mine, default=None)]
    dist.broadcast_object_list(choice, src=0)
    return choice[0]


# %% the oldest step that all have
def step_to_resume(mine):
    lists = [None] * dist.get_world_size()
    dist.all_gather_object(lists, mine)
    return min(set(mine).intersection(*lists), default=None)


# %% the lists are taken to be sorted
def step_to_resume(mine):
    lists = [None] * dist.get_world_size()
    dist.all_gather_object(lists, mine)
    common = [step for step in lists[0] if all(step in other for other in lists)]
    return common[-1] if common else None


# %% each rank compares its disk with rank 0's alone, and rank 1's choice stands
def step_to_resume(mine):
    rank_0s, choices = [mine], [None] * dist.get_world_size()
    dist.broadcast_object_list(rank_0s, src=0)
    dist.all_gather_object(choices, max(set(mine) & set(rank_0s[0]), default=None))
    return choices[1]
