"""How a cell that shows or runs an example is redrawn for the site."""

import pytest
from docutils import nodes

from everyrank import examples
from tools import scripts

RUN = "$ python one_device.py\nstep 1: loss 1.0\n"


def redraw(tmp_path, code, printed):
    """Return the kind and the text of each block that takes the cell's place."""
    cell = nodes.literal_block(code, code, language="Python")
    output = nodes.literal_block(printed, printed, classes=["sphx-glr-script-out"])
    section = nodes.section("", cell, output)
    scripts.Page(tmp_path).redraw(cell, output)
    return [("".join(block["classes"]) or "code", block.astext()) for block in section]


def test_a_call_gives_way_and_the_code_around_it_stays(tmp_path):
    code = 'import os\n\noutput = examples.show_run(\n    "python one_device.py"\n)\nassert output'
    before, (kind, text), after = redraw(tmp_path, code, RUN)
    assert (before, kind, after) == (("code", "import os"), "terminal", ("code", "assert output"))
    assert "keeps this output as output" in text and "one_device.zip" in text


def test_a_call_inside_other_code_stays(tmp_path):
    code = 'losses = examples.losses(examples.show_run("python one_device.py"))'
    blocks = redraw(tmp_path, code, RUN)
    assert blocks[0] == ("code", code) and [kind for kind, _ in blocks[1:]] == ["terminal"]


def test_several_calls_share_out_the_output_and_a_script_is_offered_once(tmp_path, capsys):
    examples.show("ladder/one_device.py", "main")
    code = 'examples.show("ladder/one_device.py", "main")'
    code += '\nexamples.show_run("python one_device.py")' * 2
    blocks = redraw(tmp_path, code, capsys.readouterr().out + RUN * 2)
    assert [kind for kind, _ in blocks] == ["shown-source", "terminal", "terminal"]
    assert ["one_device.zip" in text for _, text in blocks] == [True, False, False]


def test_what_else_a_cell_prints_is_not_taken_for_the_file(tmp_path, capsys):
    examples.show("ladder/data.py")
    code = 'examples.show("ladder/data.py")\nprint(42)'
    blocks = redraw(tmp_path, code, capsys.readouterr().out + "42")
    assert (blocks[0], blocks[2]) == (("code", code), ("sphx-glr-script-out", "42"))


@pytest.mark.parametrize("code", ["print(text)", "examples.show(name)"])
def test_any_other_cell_is_left_alone(tmp_path, code):
    assert redraw(tmp_path, code, RUN) == [("code", code), ("sphx-glr-script-out", RUN)]
