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


def forgets() -> int:
    dist.get_rank()


def sometimes_none() -> int | None:
    return dist.get_rank() or None


def promises_nothing() -> None:
    dist.get_rank()


class Counter:
    def total(self) -> int:
        dist.get_rank()


def expect_one(value):
    if value != 1:
        raise AssertionError(f"got {value}")


@pytest.mark.parametrize(
    ("test", "says"),
    [
        (lambda: forgets() + 1, "Not yet. forgets gives back None: it needs a `return`.\n"),
        (lambda: expect_one(Counter().total()), "Counter.total gives back None"),
        (lambda: expect_one(sometimes_none()), "got None"),
        (lambda: expect_one(promises_nothing()), "got None"),
    ],
)
def test_only_a_forgotten_return_is_called_one(test, says, capsys):
    check(test)
    assert says in capsys.readouterr().out


def test_every_wrong_answer_is_tried_and_then_the_solution(tmp_path):
    file = tmp_path / exercises.WRONG_ANSWERS / "my_sum.py"
    file.parent.mkdir(parents=True)
    file.write_text('"""Doc."""\n\n# %% too small\nf = 1\n\n# %% too large\nf = 9\n')
    others = exercises.wrong_answers(tmp_path / "notebooks/part/01_my_sum.ipynb")
    cell = v4.new_code_cell("check(test)", outputs=[v4.new_output("stream", text=exercises.OPEN)])
    folded = {exercises.SOLUTION: "def f():\n    return 3", exercises.MISTAKE: "f = 0"}
    text = "".join(
        f"<summary>{k}</summary>```python\n{v}\n```</details>" for k, v in folded.items()
    )
    found = exercises.trials([cell, v4.new_markdown_cell(text)], others)
    assert [(" ".join(trial.code.split()[:-1]), trial.verdict) for trial in found] == [
        *((code, exercises.WRONG) for code in ("f = 0", "f = 1", "f = 9", "def f(): 3")),
        ("def f(): return 3", exercises.SOLVED),
    ]
