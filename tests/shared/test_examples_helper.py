"""``everyrank.examples``, with which lessons show and run real files."""

import pytest

from everyrank import examples


def test_a_command_runs_in_the_folder_and_outside_this_job(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    code = "import os, sys; print(os.getcwd(), os.getenv('RANK'), sys.argv[1])"
    said = examples.run(f'python -c "{code}" examples/finetune.py', tmp_path)
    assert said == f"{tmp_path} None {examples.path('finetune.py')}\n"


def test_another_status_is_an_error_with_the_output(tmp_path):
    assert examples.run("everyrank explain nothing", tmp_path, status=1) == ""
    with pytest.raises(RuntimeError, match=r"(?s)status 1:.*cannot read nothing"):
        examples.run("everyrank explain nothing", tmp_path)


def test_a_wrong_name_lists_the_right_ones():
    with pytest.raises(FileNotFoundError, match=r"Choose from: .*finetune\.py"):
        examples.show("fine_tune.py")
