"""A group that outlives ``destroy_process_group`` can abort its process at exit."""

import pytest

PROGRAM = """
import weakref, torch.distributed as dist
{start}
group = weakref.ref(dist.group.WORLD)
train(device)
dist.destroy_process_group()
assert group() is None
"""
HELLO = "import sys; sys.path.insert(0, 'examples'); from hello_ddp import *; device = setup()"
HELPER = """
from everyrank import init_distributed
device = init_distributed()
from examples.hello_ddp import train
"""


@pytest.mark.parametrize("start", [HELLO, HELPER], ids=["hello_ddp", "helper"])
def test_nothing_holds_a_destroyed_group(python, start):
    alone = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    store = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 0}
    [done] = python("-c", PROGRAM.format(start=start), each=[alone | store])
    assert done.returncode == 0, done.stderr
