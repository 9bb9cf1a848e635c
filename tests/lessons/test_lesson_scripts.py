"""Each lesson opens with a script that a reader can take away."""

import ast
import re

import pytest
from printed_commands import FOLDER, calls, commands, files

from everyrank import examples
from everyrank._base.lessons import all_lessons

FALLBACK = re.compile(
    r"from accelerator (import [\w, ]+\w) .*\nexcept ImportError:\n.*everyrank \1\n"
)
# Where DeepSpeed or torchvision is missing, these take the course's engine or images.
STAND_INS = {"cifar_deepspeed.py": ["everyrank.cifar"], "cifar_data.py": ["everyrank.cifar"]}


@pytest.mark.parametrize("lesson", all_lessons())
def test_a_script_and_its_command_come_first(lesson):
    assert calls(lesson, "show")[0].lineno < 50
    # Two machines take a command each, at once.
    assert calls(lesson, "run_together" if lesson == "multi_node" else "show_run")[0].lineno < 80


@pytest.mark.parametrize("lesson", all_lessons())
def test_a_command_names_bare_files_that_need_nothing_of_the_course(lesson):
    for command, _ in commands(lesson):
        assert files(command) and "examples/" not in command
        if "everyrank" in command.split():  # It is one of the course's own tools.
            continue
        for name in files(command):
            source = FALLBACK.sub("", examples.path(name).read_text(encoding="utf-8"))
            imported = re.findall(r"(?m)^ *(?:from|import) (everyrank\S*)", source)
            assert imported == STAND_INS.get(name, []), name


@pytest.mark.parametrize("path", sorted(FOLDER.rglob("*.py")), ids=lambda p: p.name)
def test_a_docstring_names_no_folder_that_the_reader_lacks(path):
    assert "examples/" not in ast.get_docstring(ast.parse(path.read_text(encoding="utf-8")))
