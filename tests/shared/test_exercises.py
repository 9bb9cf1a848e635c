"""What ``check`` tells the reader, and what the build demands of an exercise."""

import pytest
import torch.distributed as dist
from nbformat import v4

from everyrank import check
from everyrank._lessons import LessonError
from tools import exercises


def untouched():
    raise NotImplementedError


def wrong_on_rank_1():
    if dist.get_rank() == 1:
        raise AssertionError("the sum is 2, not 3")


def unsupported():
    raise NotImplementedError("no such kernel")


@pytest.mark.parametrize(
    ("test", "start"),
    [
        (untouched, "This exercise is still open"),
        (wrong_on_rank_1, "Not yet. On rank 1 of 2: the sum is 2, not 3"),
        (unsupported, "Not yet. Rank"),
        (lambda: dist.get_rank() and dist.barrier(), "Not yet. The ranks can no longer"),
        (dist.barrier, "Solved"),
    ],
)
def test_the_verdict(test, start, capsys):
    check(test)
    assert capsys.readouterr().out.startswith(start)


@pytest.mark.parametrize("printed", ["Solved", "", "Not yet. Rank 0 of 2 raised NameError: x"])
def test_a_wrong_answer_must_really_fail_the_check(printed):
    def execute(code, output_hook, timeout):
        output_hook({"content": {"text": printed}})

    with pytest.raises(LessonError, match="should end in 'Not yet'"):
        exercises.Trial("wrong", "", exercises.WRONG).run(execute)


def test_an_exercise_must_be_open_and_have_both_answers():
    cell = v4.new_code_cell("check(test)")
    with pytest.raises(LessonError, match="must start out open"):
        exercises.trials([cell])
    cell.outputs = [v4.new_output("stream", text=exercises.OPEN)]
    solution = v4.new_markdown_cell("<summary>Solution</summary>```python\nx\n```</details>")
    with pytest.raises(LessonError, match="A plausible wrong answer"):
        exercises.trials([cell, solution])
