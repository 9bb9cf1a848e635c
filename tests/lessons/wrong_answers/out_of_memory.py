"""More wrong answers to the exercise of out_of_memory."""


# %% each loss becomes a number at once, but its batch has saved activations by then
def evaluate(model, batches):
    model.eval()
    losses = [model(x, y).item() for x, y in batches]
    model.train()
    return sum(losses) / len(losses)


# %% dropout stays on
@torch.no_grad()
def evaluate(model, batches):
    return torch.stack([model(x, y) for x, y in batches]).mean().item()


# %% dropout stays off afterwards
@torch.no_grad()
def evaluate(model, batches):
    model.eval()
    return torch.stack([model(x, y) for x, y in batches]).mean().item()


# %% the model is frozen for good
def evaluate(model, batches):
    model.eval().requires_grad_(False)
    losses = [model(x, y) for x, y in batches]
    model.train()
    return torch.stack(losses).mean().item()


# %% each rank keeps the loss of its own batches
@torch.no_grad()
def evaluate(model, batches):
    model.eval()
    losses = [model(x, y) for x, y in batches]
    model.train()
    return torch.stack(losses).mean().item()
