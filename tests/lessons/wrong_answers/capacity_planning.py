"""More wrong answers to the exercise of capacity_planning."""


# %% the order of the ranks is not restored
def gather_in_two_levels(piece, mesh):
    for name in ("between", "within"):
        gathered = piece.new_empty(mesh[name].size() * len(piece))
        dist.all_gather_single(gathered, piece, group=mesh.get_group(name))
        piece = gathered
    return piece


# %% one long ring
def gather_in_two_levels(piece, mesh):
    gathered = piece.new_empty(mesh.size() * len(piece))
    dist.all_gather_single(gathered, piece)
    return gathered


# %% only within the machine
def gather_in_two_levels(piece, mesh):
    gathered = piece.new_empty(mesh["within"].size() * len(piece))
    dist.all_gather_single(gathered, piece, group=mesh.get_group("within"))
    return gathered


# %% whole pieces are not kept together
def gather_in_two_levels(piece, mesh):
    for name in ("between", "within"):
        gathered = piece.new_empty(mesh[name].size() * len(piece))
        dist.all_gather_single(gathered, piece, group=mesh.get_group(name))
        piece = gathered
    return piece.view(mesh["within"].size(), -1).T.flatten()


# %% the mesh's sizes are swapped in the transpose, which a square mesh forgives
def gather_in_two_levels(piece, mesh):
    for name in ("between", "within"):
        gathered = piece.new_empty(mesh[name].size() * len(piece))
        dist.all_gather_single(gathered, piece, group=mesh.get_group(name))
        piece = gathered
    return piece.view(*mesh.shape, -1).transpose(0, 1).flatten()
