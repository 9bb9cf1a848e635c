import pytest
import torch.distributed as dist


@pytest.fixture(autouse=True)
def no_group_is_left(plain_environment):
    yield
    if dist.is_initialized():
        dist.destroy_process_group()
