"""Names, signatures, flags and lessons that have been released stay as they are."""

import json
from pathlib import Path

import pytest
from released_surface import breaks, describe, parameters

# Changes since the release. Each has its upgrade step in CHANGELOG.md.
ANNOUNCED = {
    "everyrank.check": {
        "parameters": [
            "positional or keyword test",
            "variadic positional args",
            "keyword-only world_size=(2, 3)",
        ]
    },
}


def test_the_released_surface_has_only_grown(monkeypatch):
    monkeypatch.setenv("EVERYRANK_DEVICE", "cpu")
    released = json.loads(Path(__file__).with_name("surface.json").read_text())
    released |= ANNOUNCED
    assert not (problems := breaks(released, describe())), "\n".join(problems)


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, d=0, *, e=0, c=2, **more: None, True),
        (lambda a, d=0, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, b=3, *, c=2: None, False),
        (lambda x, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_a_signature_may_only_gain_optional_parameters(new, compatible):
    sides = ({"f": {"parameters": parameters(f)}} for f in (lambda a, b=1, *, c=2: None, new))
    assert (breaks(*sides) == []) == compatible


def test_a_new_parameter_may_not_take_from_star_args():
    functions = lambda f, *args: None, lambda f, size=2, *args: None
    assert breaks(*({"f": {"parameters": parameters(f)}} for f in functions))


def test_names_and_choices_may_come_but_not_go():
    small, large = {"--x": {"choices": [1]}}, {"--x": {"choices": [1, 2]}, "--y": {}}
    assert breaks(small, large) == []
    assert breaks(large, small) == ["--x: choices was [1, 2], and is now [1]", "--y is gone"]
