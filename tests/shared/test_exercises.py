"""What ``check`` tells the reader, and what the build demands of an exercise."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist
from nbformat import v4

from everyrank import DeadlockError, _exercises, check
from everyrank._base.errors import NoRoomError
from everyrank._base.lessons import LessonError
from tools import exercises


def untouched():
    raise NotImplementedError


def wrong_on_rank_1():
    if dist.get_rank() == 1:
        raise AssertionError("the sum is 2, not 3")


def wrong_on_rank_2():
    if dist.get_rank() == 2:
        raise AssertionError("no")


def unsupported():
    raise NotImplementedError("no such kernel")


@pytest.mark.parametrize(
    ("test", "start"),
    [
        (untouched, "This exercise is still open"),
        (wrong_on_rank_1, "Not yet. On rank 1 of 2: the sum is 2, not 3"),
        (unsupported, "Not yet. Rank"),
        (lambda: dist.get_rank() and dist.barrier(), "Not yet. The ranks can no longer"),
        (
            wrong_on_rank_2,
            "Not yet. The check passes on 2 ranks, but not on 3. On rank 2 of 3: no",
        ),
        (dist.barrier, "Solved: the check passes on 2 and 3 ranks."),
    ],
)
def test_the_verdict(test, start, capsys):
    check(test)
    assert capsys.readouterr().out.startswith(start)


@pytest.fixture
def launches(monkeypatch):
    """Note the sizes that are launched, and raise the error that is filed under one."""

    def launch(test, *args, world_size, timeout):
        seen.sizes.append(world_size)
        if world_size in seen.errors:
            raise seen.errors[world_size]

    seen = SimpleNamespace(sizes=[], errors={})
    monkeypatch.setattr(_exercises, "launch", launch)
    return seen


@pytest.mark.parametrize(
    ("world_size", "tried", "printed"),
    [
        (3, [3], "Solved: the check passes on 3 ranks.\n"),
        (1, [1], "Solved: the check passes on 1 rank.\n"),
        ([4, 2, 4, 3], [4, 2, 3], "Solved: the check passes on 2, 3 and 4 ranks.\n"),
        ((5, 2), [5], "Not yet. Stuck.\n"),
        ((2, 5, 3), [2, 5], "Not yet. The check passes on 2 ranks, but not on 5. Stuck.\n"),
    ],
)
def test_sizes_are_tried_in_order_until_one_fails(world_size, tried, printed, launches, capsys):
    launches.errors[5] = DeadlockError("Stuck.")
    check(int, world_size=world_size)
    assert (launches.sizes, capsys.readouterr().out) == (tried, printed)


def test_an_answer_is_not_solved_if_a_size_cannot_be_run(launches, capsys):
    launches.errors[8] = NoRoomError(8, "needs more memory.")
    check(int, world_size=(4, 8))
    printed = capsys.readouterr().out
    assert printed.startswith("Right so far: the check passes on 4 ranks, but can't be run on 8.")
    assert "needs more memory" in printed
    with pytest.raises(NoRoomError):
        check(int, world_size=(8, 4))


@pytest.mark.parametrize("world_size", [(), (2, 0), (2, 2.5), "23", None])
def test_bad_sizes_are_refused_before_anything_runs(world_size, launches):
    with pytest.raises((TypeError, ValueError), match="world_size"):
        check(int, world_size=world_size)
    assert not launches.sizes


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
