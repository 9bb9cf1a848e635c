"""What the lessons don't try of ``fsdp_checkpoint.py`` and ``expert_parallel.py``."""

import pytest

from everyrank import examples

pytestmark = pytest.mark.usefixtures("plain_environment")


def test_a_save_that_was_cut_short_is_passed_over_and_replaced(tmp_path):
    command = "torchrun --standalone --nproc-per-node 2 fsdp_checkpoint.py"
    unbroken = examples.losses(examples.run(command, tmp_path))
    (index := tmp_path / "checkpoints/epoch-000002/.metadata").unlink()
    resumed = examples.run("python fsdp_checkpoint.py", tmp_path)
    assert resumed.startswith("resumed after epoch 1\nstep 5: ")
    assert examples.losses(resumed) == unbroken[4:] and index.exists()


def test_ranks_that_do_not_divide_the_experts_are_refused():
    command = "torchrun --standalone --nproc-per-node 3 expert_parallel.py 2>&1"
    assert "3 ranks can't share 4 experts" in examples.run(command, status=1)
