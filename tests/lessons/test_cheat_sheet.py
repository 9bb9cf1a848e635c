"""The examples of docs/cheat_sheet.md, read from the page and run on real ranks."""

import ast
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from everyrank import current_device, launch

PAGE = (Path(__file__).parents[2] / "docs" / "cheat_sheet.md").read_text(encoding="utf-8")
CARDS = dict(card.split("\n", 1) for card in PAGE.split("\n## ")[1:-1])
RANKS = 3
UNDEFINED = "undefined"


def block(card, language):
    """Return the text of a card's code block in that language, or "" if it has none."""
    found = re.search(rf"```{language}\n(.*?)```", card, re.S)
    return found[1] if found else ""


def held(card, rank, when):
    """Return what the card's table says that a rank holds "before" or "after", by variable."""
    rows = [re.split(r" {2,}", line) for line in block(card, "text").splitlines()]
    if not rows:
        return {}
    assert [row[0] for row in rows] == ["rank", *map(str, range(RANKS))]
    return {
        heading.split()[0]: cell if cell == UNDEFINED else ast.literal_eval(cell)
        for heading, cell in zip(rows[0], rows[1 + rank], strict=True)
        if heading.endswith(f" {when}")
    }


def to_tensors(value, blank=False):
    """Make a tensor of a list, and a list of tensors of a nested one."""
    if value is None:
        return None
    if isinstance(value[0], list):
        return [to_tensors(piece, blank) for piece in value]
    tensor = torch.tensor(value, dtype=torch.float32, device=current_device())
    return tensor.fill_(torch.nan) if blank else tensor


def to_lists(value):
    if isinstance(value, list):
        return [piece.tolist() for piece in value]
    return None if value is None else value.tolist()


def run_card(card):
    before, after = (held(card, dist.get_rank(), when) for when in ("before", "after"))
    variables = {name: to_tensors(value) for name, value in before.items()}
    for name in after.keys() - before.keys():  # An output takes only its shape from the page.
        variables[name] = to_tensors(after[name], blank=True)
    exec(block(card, "python"), {"dist": dist}, variables)
    return {
        name: UNDEFINED if value == UNDEFINED else to_lists(variables[name])
        for name, value in after.items()
    }


@pytest.fixture(scope="module")
def results():
    return launch(
        lambda: {title: run_card(card) for title, card in CARDS.items()}, world_size=RANKS
    )


@pytest.mark.parametrize("title", CARDS)
def test_ranks_end_with_what_the_card_says(title, results):
    stated = [held(CARDS[title], rank, "after") for rank in range(RANKS)]
    assert [result[title] for result in results] == stated


def test_no_card_escapes_the_check():
    assert len(CARDS) == PAGE.count("```python") == 10
    assert all("dist." in block(card, "python") for card in CARDS.values())
    assert [title for title, card in CARDS.items() if not held(card, 0, "after")] == ["Barrier"]


def test_every_function_that_the_page_names_exists():
    assert [name for name in re.findall(r"\bdist\.(\w+)", PAGE) if not hasattr(dist, name)] == []
