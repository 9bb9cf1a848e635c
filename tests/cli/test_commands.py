"""``everyrank list``, ``run`` and ``copy``, and what they say to a PyTorch that is too old."""

import json
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from everyrank._base.lessons import ROOT, all_lessons, find_lesson
from everyrank._cli import main
from everyrank._torch.versions import too_old


def test_list_gives_each_name_and_title(capsys):
    assert main(["list"]) == 0
    listed = re.findall(r"(?m)^  (\w+) +(.*)$", capsys.readouterr().out)
    assert listed == [(name, lesson.title) for name, lesson in all_lessons().items()]


def test_run_suggests_a_name(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", "ddp-basic"])
    assert "Did you mean ddp_basics?" in capsys.readouterr().err


def test_copy_keeps_edits_and_restores_what_is_missing(tmp_path, capsys):
    assert main(["copy", str(tmp_path / "new folder")]) == 0
    edited, deleted, linked, *others = sorted(tmp_path.glob("*/*/*.ipynb"))
    assert len(others) + 3 == len(all_lessons())
    original = deleted.read_bytes()
    edited.write_text("my answers")
    deleted.unlink()
    linked.unlink()
    linked.symlink_to(tmp_path / "elsewhere")
    capsys.readouterr()

    assert main(["copy", str(tmp_path / "new folder")]) == 0
    assert (edited.read_text(), deleted.read_bytes()) == ("my answers", original)
    assert not (tmp_path / "elsewhere").exists()
    said = capsys.readouterr().out
    assert "Copied 1 of" in said
    assert re.findall(r"(?m)^  (.*)$", said) == [str(edited), str(linked)]


def test_copy_names_a_folder_that_it_cannot_make(tmp_path, capsys):
    (file := tmp_path / "file").write_text("mine")
    assert main(["copy", str(file)]) == 1
    assert str(file) in capsys.readouterr().err and file.read_text() == "mine"


def test_copy_leaves_no_half_file_when_the_disk_fills(tmp_path):
    limit = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (1000, 1000))"
    code = f"{limit}; from everyrank._cli import main; exit(main(['copy', {str(tmp_path)!r}]))"
    done = subprocess.run([sys.executable, "-Bc", code], capture_output=True, text=True)
    assert done.returncode == 1 and "File too large" in done.stderr
    assert not any(map(Path.is_file, tmp_path.rglob("*")))


def test_copy_says_how_to_open_the_welcome_page(tmp_path, capsys):
    assert main(["copy", str(tmp_path / "new folder")]) == 0
    *command, page = shlex.split(capsys.readouterr().out.rpartition(": ")[2])
    assert command == ["jupyter", "lab"]
    original = (ROOT / "notebooks/welcome.ipynb").read_bytes()
    assert Path(page).read_bytes() == original.replace(b"](../", b"](")


@pytest.mark.parametrize(
    ("version", "old"),
    [
        ("1.13.1", True),
        ("2.9.1+cpu", True),
        ("2.10.0", True),
        ("2.11.0a0+git1", False),
        ("3.0", False),
    ],
)
def test_which_versions_are_too_old(version, old):
    assert bool(too_old(version)) == old


def test_run_refuses_an_old_torch(monkeypatch, capsys):
    monkeypatch.setattr(metadata, "version", lambda _: "2.9.1")
    monkeypatch.setattr("os.execv", lambda *_: pytest.fail("the lesson was started"))
    assert main(["run", "ddp_basics"]) == 1
    assert "needs PyTorch 2.11 or newer, but this is 2.9.1" in capsys.readouterr().err


@pytest.mark.parametrize(
    "words",
    [
        ["-c", "from everyrank import launch"],
        ["-m", "everyrank", "cifar"],
        ["-m", "everyrank", "doctor"],
    ],
)
def test_an_old_torch_is_named_before_anything_trips_on_it(tmp_path, words):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("from . import distributed\n__version__ = '2.4.0'")
    (tmp_path / "torch/distributed.py").write_text("def is_available(): return True")
    done = subprocess.run([sys.executable, *words], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "needs PyTorch 2.11 or newer" in " ".join((done.stdout + done.stderr).split())


def test_a_notebook_without_the_helper_says_how_to_install_it(tmp_path):
    cells = json.loads(find_lesson("ddp_basics").notebook.read_bytes())["cells"]
    first = "".join(next(cell for cell in cells if cell["cell_type"] == "code")["source"])
    assert first.startswith("# This cell only checks")
    bare = [sys.executable, "-I", "-S", "-c", first]
    done = subprocess.run(bare, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "%pip install" in done.stderr.splitlines()[-1]


def test_cifar_gets_its_arguments_and_gives_its_exit_code(tmp_path, capsys):
    assert main(["cifar", "--data", str(tmp_path / "absent")]) == 1
    assert "absent" in capsys.readouterr().err
