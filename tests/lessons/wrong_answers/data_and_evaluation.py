"""More wrong answers to the exercise of data_and_evaluation."""


# %% the whole stream is read, to count it
def in_step(loader):
    everything = list(loader)
    shortest = torch.tensor(len(everything), device=current_device())
    dist.all_reduce(shortest, op=dist.ReduceOp.MIN)
    yield from everything[: shortest.item()]


# %% the ranks stop only when all have run out
def in_step(loader):
    iterator = iter(loader)
    while True:
        batch = next(iterator, None)
        ready = torch.tensor(int(batch is not None), device=current_device())
        dist.all_reduce(ready)
        if ready.item() == 0:
            return
        if batch is not None:
            yield batch


# %% a batch that is false is taken for the end
def in_step(loader):
    iterator = iter(loader)
    while True:
        batch = next(iterator, None)
        finished = torch.tensor(int(not batch), device=current_device())
        dist.all_reduce(finished)
        if finished.item() > 0:
            return
        yield batch


# %% the vote comes after the batch
def in_step(loader):
    iterator, finished = iter(loader), torch.tensor(0, device=current_device())
    while finished.item() == 0:
        batch = next(iterator, None)
        if batch is not None:
            yield batch
        finished = torch.tensor(int(batch is None), device=current_device())
        dist.all_reduce(finished)
