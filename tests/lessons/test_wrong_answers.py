"""Every wrong answer fails its exercise's check. The notebooks' own tests try the solutions."""

import ast

import nbformat
import pytest
from lesson_parts import borrow, used_by

from everyrank._base.lessons import all_lessons, find_lesson
from tools.exercises import trials, wrong_answers


@pytest.mark.parametrize("name", all_lessons())
def test_only_the_solution_passes(name, plain_environment, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("EVERYRANK_CIFAR10", "generated")
    monkeypatch.chdir(tmp_path)
    notebook = find_lesson(name).notebook
    # The solution is among them, so the wrong ones can't fail for want of a part of the lesson.
    tried = trials(nbformat.read(notebook, 4).cells, wrong_answers(notebook))
    statements = [statement for trial in tried for statement in ast.parse(trial.code).body]
    lesson = borrow(name, *set().union(*map(used_by, statements)))
    for trial in tried:
        exec(trial.code, lesson)
        trial.judge(capsys.readouterr().out)
