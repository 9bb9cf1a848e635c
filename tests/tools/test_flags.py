"""The pages' tables of flags, which are made from the parsers."""

import argparse
import re

import pytest

from everyrank._base.lessons import ROOT
from tools.flags import parser_of, tables

PAGES = {
    "cifar": "everyrank.cifar._flags",
    "compare": "everyrank._cli.compare",
    "doctor": "everyrank._cli.doctor",
    "explainer": "everyrank._cli.explain",
    "finetune": "finetune",
    "plan": "everyrank._cli.plan",
    "watch": "everyrank._cli.watch",
}


@pytest.mark.parametrize(("page", "module"), PAGES.items())
def test_a_commands_page_has_a_row_for_each_flag_of_its_help(page, module):
    markdown = (ROOT / f"notebooks/docs/{page}.md").read_text(encoding="utf-8")
    cells = " ".join(re.findall(r"(?m)^\| (`-.*?) \|", markdown))
    lines = re.findall(r"(?m)^  (-\S+(?: \S+)*)", parser_of(module).format_help())
    wanted = set(re.findall(r"(?<!\S)-[\w-]+", " ".join(lines))) - {"-h", "--help"}
    assert wanted and set(re.findall(r"`(-[\w-]+)", cells)) == wanted


def test_a_row_has_the_values_the_default_and_the_choices():
    parser = argparse.ArgumentParser()
    parser.add_argument("-n", "--sizes", nargs="+", metavar="N", required=True, help="as --mode")
    parser.add_argument("--secret", help=argparse.SUPPRESS)
    group = parser.add_argument_group("the rest")
    group.add_argument("--mode", choices="abc", default="a", help="`%(default)s` reads MY_MODE")
    text = tables(parser)
    assert re.findall(r"\* - (`.*)\n +- (.*)", text) == [
        ("``-n``, ``--sizes N ...``", "As ``--mode``. Required."),
        ("``--mode``", "``a`` reads ``MY_MODE``. Takes ``a``, ``b`` or ``c``."),
    ]
    assert text.index("--sizes") < text.index(".. rubric:: The rest") < text.index("MY_MODE")


def test_a_flag_without_help_is_an_error():
    parser = argparse.ArgumentParser()
    parser.add_argument("--bare")
    with pytest.raises(ValueError, match=r"--bare.* needs a help text"):
        tables(parser)
