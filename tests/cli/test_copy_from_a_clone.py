"""``everyrank copy`` takes the course's files from a clone, and none of the reader's."""

import shutil
import subprocess
import sys

import pytest

from everyrank._base.lessons import ROOT
from everyrank._cli import main


@pytest.fixture
def clone(tmp_path):
    for name in ("everyrank", "examples", "notebooks", "tutorials", "docs"):
        unwanted = shutil.ignore_patterns("__pycache__", "_build", "lessons")
        shutil.copytree(ROOT / name, tmp_path / "clone" / name, ignore=unwanted)
    return tmp_path / "clone"


def copy_from(clone):
    command = [sys.executable, "-m", "everyrank", "copy", "../copy"]
    return subprocess.run(command, cwd=clone, capture_output=True, text=True, timeout=60)


def examples_in(folder):
    files = (path for path in (folder / "examples").rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix() for path in files}


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="only git knows the course's own files")
def test_every_example_of_the_course_is_copied(tmp_path):
    tracked = subprocess.check_output(["git", "ls-files", "examples"], cwd=ROOT, text=True)
    assert main(["copy", str(tmp_path)]) == 0
    assert examples_in(tmp_path) == set(tracked.splitlines()), "update _EXAMPLES in _cli/copy.py"


def test_the_readers_work_stays_behind(clone, tmp_path):
    (clone / "examples/run.v2").mkdir()
    mine = ["examples/mine.py", "examples/chats.jsonl", "examples/run.v2/checkpoint.pt"]
    for name in mine:
        (clone / name).write_text("private")
    (clone / "examples/gone.txt").symlink_to("nowhere")
    with (clone / "docs/finetune.md").open("a") as page:
        page.write("My notes on [my data](../examples/chats.jsonl).")

    done = copy_from(clone)
    assert (done.returncode, done.stderr) == (0, "")
    copied = examples_in(tmp_path / "copy")
    assert "examples/device_tests/checks.py" in copied and copied.isdisjoint(mine)


def test_an_example_that_the_reader_has_moved_is_named_and_the_rest_copied(clone, tmp_path):
    (clone / "examples/train_ddp.py").rename(clone / "examples/mine.py")
    done = copy_from(clone)
    assert done.returncode == 1 and "train_ddp.py is missing" in done.stderr
    assert "examples/train_fsdp.py" in examples_in(tmp_path / "copy")
