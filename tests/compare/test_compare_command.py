"""The command itself, with new interpreters."""

from pathlib import Path

import pytest

from everyrank._cli import main

PROGRAMS = Path(__file__).parent / "programs"


def test_buffers_from_a_set_of_strings_are_found(python):
    words = "-m", "everyrank", "compare", "--nproc", 2, PROGRAMS / "classifier.py", "set"
    [done] = python(*words, each=[{"PYTHONHASHSEED": None}])
    text = " ".join(done.stdout.split())
    assert done.returncode == 1, done.stderr
    assert "Before step 1, the initial values of" in text and "a set of strings" in text


def test_a_script_is_confined_before_it_imports_torch(python, tmp_path):
    (tmp_path / "results").mkdir()
    script = tmp_path / "tidy.py"
    script.write_text(
        "import os, shutil\n"
        f"if os.environ['RANK'] == '0': shutil.rmtree({str(tmp_path / 'results')!r})\n"
        "import torch\n"
    )
    [done] = python("-m", "everyrank", "compare", "--nproc", 2, script)
    assert done.returncode == 2 and "took no step" in done.stdout
    assert (tmp_path / "results").is_dir()


@pytest.mark.parametrize(
    ("code", "words"),
    [("print('no training')", "took no step"), ("1 / 0", "failed with status 1 before a step")],
)
def test_a_script_that_takes_no_step(python, tmp_path, code, words):
    (script := tmp_path / "idle.py").write_text(code)
    [done] = python("-m", "everyrank", "compare", "--nproc", 2, script)
    assert done.returncode == 2 and words in done.stdout
    assert ("ZeroDivisionError" if "failed" in words else "no training") in done.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([__file__], "--nproc"),
        (["--nproc", "1", __file__], "at least 2"),
        (["--nproc", "2", "--steps", "0", __file__], "from 1 to 1000"),
        (["--nproc", "2", "--steps", "1001", __file__], "from 1 to 1000"),
        (["--nproc", "2", "nowhere.py"], "there is no script nowhere.py"),
        (["--nproc", "2", "--reference", "nowhere.py", __file__], "no script nowhere.py"),
        (["--nproc", "2", "--reference", "it's", __file__], "must be a script"),
        (["--nproc", "2", "--reference", "", __file__], "must be a script"),
    ],
)
def test_bad_arguments_are_refused(plain_environment, capsys, words, message):
    with pytest.raises(SystemExit) as ended:
        main(["compare", *words])
    assert ended.value.code == 2 and message in capsys.readouterr().err
