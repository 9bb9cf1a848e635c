"""More wrong answers to the exercise of fast_cifar."""


# %% every rank does all the work
def shared_out(transform, gradients):
    return [transform(g) for g in gradients]


# %% rank 0 does all the work
def shared_out(transform, gradients):
    results = [transform(g) if dist.get_rank() == 0 else g for g in gradients]
    for result in results:
        dist.broadcast(result, src=0)
    return results


# %% each rank keeps its share to itself
def shared_out(transform, gradients):
    return [transform(g) for g in gradients[dist.get_rank() :: dist.get_world_size()]]


# %% every result is broadcast from rank 0
def shared_out(transform, gradients):
    rank, size = dist.get_rank(), dist.get_world_size()
    results = [transform(g) if n % size == rank else g for n, g in enumerate(gradients)]
    for result in results:
        dist.broadcast(result, src=0)
    return results
