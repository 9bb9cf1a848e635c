"""A Sphinx extension: ``.. flags:: MODULE`` lists the flags of that module's ``build_parser()``.

The module is one of the package's, or a script in examples/. The text is that of ``--help``.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from everyrank._base.lessons import ROOT

# What is typed, and so must be set as code: Sphinx would turn a flag's hyphens into a dash.
_CODE = re.compile(r"`([^`]+)`|((?<![\w-])--[a-z][\w-]*|\b[A-Za-z]+_\w+|\b(?:RANK|ARGS)\b)")


def parser_of(module: str) -> argparse.ArgumentParser:
    sys.path.append(examples := str(ROOT / "examples"))
    try:
        parser: argparse.ArgumentParser = import_module(module).build_parser()
    finally:
        sys.path.remove(examples)
    return parser


def tables(parser: argparse.ArgumentParser) -> str:
    """Return reST: one table for the plain arguments, and one under each group's title."""
    groups: dict[str | None, list[argparse.Action]] = {}
    # argparse has no public way to list its arguments. Its own two groups come first.
    for place, group in enumerate(parser._action_groups):
        for action in group._group_actions:
            if action.dest != "help" and action.help != argparse.SUPPRESS:
                groups.setdefault(group.title if place > 1 else None, []).append(action)
    return "\n".join(line for title, actions in groups.items() for line in _table(title, actions))


def _table(title: str | None, actions: list[argparse.Action]) -> Iterator[str]:
    if title:
        yield f".. rubric:: {_capital(title)}\n"
    yield ".. list-table::\n   :header-rows: 1\n   :widths: 1 2\n\n   * - Flag\n     - Meaning"
    for action in actions:
        yield f"   * - {_spelling(action)}\n     - {_meaning(action)}"
    yield ""


def _spelling(action: argparse.Action) -> str:
    name = action.metavar or action.dest.upper()
    values = " ".join(name) if isinstance(name, tuple) else name
    if action.nargs == 0 or action.choices:
        values = ""
    elif action.nargs in ("+", "*"):
        values = f"{values} ..." if action.nargs == "+" else f"[{values} ...]"
    *others, last = action.option_strings or [""]
    return ", ".join(f"``{each}``" for each in [*others, f"{last} {values}".strip()])


def _meaning(action: argparse.Action) -> str:
    if not action.help:
        raise ValueError(f"{_spelling(action)} needs a help text")
    text = (action.help % vars(action)).replace("*", r"\*")
    text = _capital(_CODE.sub(lambda found: f"``{found[1] or found[2]}``", text)) + "."
    if action.choices:
        *others, last = (f"``{choice}``" for choice in action.choices)
        text += f" Takes {', '.join(others)} or {last}."
    return f"{text} Required." if action.required and action.option_strings else text


def _capital(text: str) -> str:
    return text[0].upper() + text[1:]


class _Flags(SphinxDirective):
    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        return self.parse_text_to_nodes(tables(parser_of(self.arguments[0])))


def setup(app: Sphinx) -> dict[str, Any]:
    app.add_directive("flags", _Flags)
    return {"parallel_read_safe": True}
