"""What the lessons don't try of the variants of ``ddp.py``: three ranks, and a gradient's scale."""

import re

import pytest
from ladder_runs import run_with_sgd

from everyrank import examples

pytestmark = pytest.mark.usefixtures("plain_environment")

SIZES = "--width 24 --depth 2 --length 18 --batch-size 24 --steps-per-epoch 2 --lr 0.5"


@pytest.fixture(scope="module")
def with_sgd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sgd")
    return lambda script, ranks: run_with_sgd(f"{script} {SIZES}", ranks, folder)


@pytest.fixture(scope="module")
def one_device(with_sgd):
    return examples.losses(with_sgd("one_device.py", 1))


@pytest.mark.parametrize("script", ["ddp_by_hand.py", "ddp_accumulate.py", "ddp_zero.py"])
def test_three_ranks_take_the_steps_of_one_device(script, with_sgd, one_device):
    assert examples.losses(with_sgd(script, 3)) == pytest.approx(one_device, abs=1.5e-4)


def test_a_rank_may_have_nothing_to_evaluate(with_sgd, one_device):
    scores = []
    for ranks in (1, 3):
        output = with_sgd("ddp_evaluate.py --held-out 2", ranks)
        assert examples.losses(output) == pytest.approx(one_device, abs=1.5e-4)
        scores.append(float(re.search(r"held out: loss (\S+) on 36 tokens", output)[1]))
    assert scores[1] == pytest.approx(scores[0], abs=1.5e-4)


def test_micro_batches_of_unequal_size_are_refused():
    output = examples.run("python ddp_accumulate.py --micro-batches 3 2>&1", status=1)
    assert "batch is 16, and can't be split 3 ways" in output
