"""What ``everyrank._torch.default_group`` relies on PyTorch to do."""

import torch.distributed as dist

from everyrank._torch.default_group import on_default_group


def test_the_default_group_is_heard_of_when_it_is_usable_and_when_it_ends(plain_environment):
    heard = []

    def made(group):
        group.get_group_store().set("key", "value")
        heard.append((group is dist.group.WORLD, dist.get_backend(group), group.size()))

    def make_and_destroy():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group(dist.new_group([0]))
        dist.destroy_process_group()

    with on_default_group(made, lambda: heard.append("destroyed")):
        make_and_destroy()
    make_and_destroy()
    assert heard == [(True, "gloo", 1), "destroyed"]
