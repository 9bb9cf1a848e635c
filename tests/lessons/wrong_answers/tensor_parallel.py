"""More wrong answers to the exercise of tensor_parallel."""


# %% the gradients are averaged, as under DDP
class GatherTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx, mine):
        everything = mine.new_empty(N * len(mine), mine.shape[1])
        dist.all_gather_single(everything, mine.contiguous())
        return everything

    @staticmethod
    def backward(ctx, gradient):
        mine = gradient.new_empty(len(gradient) // N, gradient.shape[1])
        dist.reduce_scatter_single(mine, gradient.contiguous())
        return mine / N


# %% every rank takes the first tokens' gradient
class GatherTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx, mine):
        everything = mine.new_empty(N * len(mine), mine.shape[1])
        dist.all_gather_single(everything, mine.contiguous())
        return everything

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.clone()
        dist.all_reduce(total)
        return total.chunk(N)[0]


# %% a rank's own tokens come first
class GatherTokens(torch.autograd.Function):
    @staticmethod
    def forward(ctx, mine):
        everything = mine.new_empty(N * len(mine), mine.shape[1])
        dist.all_gather_single(everything, mine.contiguous())
        return everything.roll(-dist.get_rank() * len(mine), dims=0)

    @staticmethod
    def backward(ctx, gradient):
        mine = gradient.new_empty(len(gradient) // N, gradient.shape[1])
        dist.reduce_scatter_single(mine, gradient.roll(dist.get_rank() * len(mine), dims=0))
        return mine
