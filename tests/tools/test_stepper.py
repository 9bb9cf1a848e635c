"""The lessons' runs show what docs/step_through.md says they do."""

import pytest

from everyrank._base.lessons import LessonError
from tools.stepper.recording import run_lesson
from tools.stepper.runs import RUNS


def by_rank(name):
    run = RUNS[name]()
    ranks = [[step for step in run.steps if step.rank == rank] for rank in range(len(run.before))]
    assert len(ranks) > 1
    return ranks


def texts(step):
    return [text for text, _ in step.cells]


def test_the_ring_finishes_one_chunk_and_then_the_rest():
    ranks = by_rank("ring")
    for steps in ranks:
        assert [texts(step).count("1111") for step in steps] == [0, 0, 1, 2, 3, 4]
        assert [step.bars[1].label.split()[0] for step in steps] == ["add"] * 3 + ["copy"] * 3
    assert [bar.label for bar in ranks[1][0].bars] == ["send 0 to 2", "add 3 from 0"]


def test_buckets_of_two_layers_leave_before_the_backward_pass_ends():
    for steps in by_rank("ddp"):
        assert texts(steps[2]) == ["none"] * 4 + ["sent"] * 2
        assert texts(steps[-1]) == ["mean"] * 6 and len(steps) == 6 + 3 + 1


def test_fsdp_has_one_block_whole_going_forward_and_two_going_backward():
    for steps in by_rank("fsdp"):
        whole = {
            step.bars[0].label: [i - 1 for i, text in enumerate(texts(step)) if text == "whole"]
            for step in steps
        }
        root = -1
        assert [whole[f"F{i}"] for i in range(4)] == [[root, i] for i in range(4)]
        assert [whole[f"B{i}"] for i in (1, 2, 3)] == [[root, i - 1, i] for i in (1, 2, 3)]
        assert whole["B0"] == [root, 0] and set(texts(steps[-1])) == {"shard"}
        assert sum(step.bars[0].is_call for step in steps) == (2 * 4 + 1) + (4 + 1)


def test_1f1b_keeps_fewer_activations_than_gpipe():
    def peaks(name):
        return [max(texts(step).count("kept") for step in steps) for steps in by_rank(name)]

    assert (peaks("gpipe"), peaks("1f1b")) == ([8, 8, 8, 8], [4, 3, 2, 1])


def test_a_statement_that_has_left_its_lesson_is_named():
    with pytest.raises(LessonError, match=r"fsdp\.py no longer contains 'no such text'"):
        run_lesson("fsdp", "no such text")
