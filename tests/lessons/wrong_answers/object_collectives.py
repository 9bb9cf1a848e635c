"""More wrong answers to the exercise of object_collectives."""


# %% rank 0 always sends
def broadcast_object(obj, src):
    data = torch.tensor(list(pickle.dumps(obj)), dtype=torch.uint8, device=current_device())
    length = torch.tensor([len(data)], device=data.device)
    dist.broadcast(length, 0)
    if dist.get_rank() != 0:
        data = data.new_empty(length.item())
    dist.broadcast(data, 0)
    return pickle.loads(bytes(data.tolist()))


# %% a buffer of a fixed size
def broadcast_object(obj, src):
    pickled = pickle.dumps(obj).ljust(2048)[:2048]
    data = torch.tensor(list(pickled), dtype=torch.uint8, device=current_device())
    dist.broadcast(data, src)
    return pickle.loads(bytes(data.tolist()))


# %% the bytes are not unpickled
def broadcast_object(obj, src):
    data = torch.tensor(list(pickle.dumps(obj)), dtype=torch.uint8, device=current_device())
    length = torch.tensor([len(data)], device=data.device)
    dist.broadcast(length, src)
    if dist.get_rank() != src:
        data = data.new_empty(length.item())
    dist.broadcast(data, src)
    return bytes(data.tolist())
