"""More wrong answers to the exercise of sharded_checkpoints."""


# %% only the seed is saved
def save_generator(generator, path):
    dcp.save({f"rank {dist.get_rank()}": generator.initial_seed()}, checkpoint_id=path)


def load_generator(generator, path):
    state = {f"rank {dist.get_rank()}": 0}
    dcp.load(state, checkpoint_id=path)
    generator.manual_seed(state[f"rank {dist.get_rank()}"])


# %% the load fills a copy of the state
def save_generator(generator, path):
    dcp.save({f"rank {dist.get_rank()}": generator.get_state()}, checkpoint_id=path)


def load_generator(generator, path):
    dcp.load({f"rank {dist.get_rank()}": generator.get_state()}, checkpoint_id=path)


# %% every rank loads rank 0's state
def save_generator(generator, path):
    dcp.save({f"rank {dist.get_rank()}": generator.get_state()}, checkpoint_id=path)


def load_generator(generator, path):
    state = generator.get_state()
    dcp.load({"rank 0": state}, checkpoint_id=path)
    generator.set_state(state)


# %% files of its own, outside the checkpoint
def save_generator(generator, path):
    torch.save(generator.get_state(), Path(path, f"{dist.get_rank()}.pt"))


def load_generator(generator, path):
    generator.set_state(torch.load(Path(path, f"{dist.get_rank()}.pt")))
