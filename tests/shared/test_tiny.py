"""The transformer and the text that the lessons on large models share."""

import pytest
import torch

from everyrank import tiny


def test_batches_are_repeatable_text_with_targets_one_token_ahead():
    inputs, targets = tiny.text_batches(3, 20, length=40)
    assert inputs.shape == targets.shape == (3, 20, 40)
    assert torch.equal(inputs[..., 1:], targets[..., :-1])
    assert torch.equal(inputs, tiny.text_batches(3, 20, length=40)[0])
    assert not torch.equal(inputs, tiny.text_batches(3, 20, length=40, seed=1)[0])
    assert " the " in tiny.decode(inputs.flatten())
    assert tiny.decode(tiny.encode("na\N{LATIN SMALL LETTER I WITH DIAERESIS}ve")) == "na?ve"


def test_a_token_sees_only_those_before_it(device):
    model = tiny.Transformer().to(device)
    first, second = (model(tiny.encode(text)[None].to(device))[0] for text in ("abcd", "abxd"))
    torch.testing.assert_close(first[:2], second[:2])
    assert not torch.allclose(first[3], second[3])


def test_heads_must_divide_the_width():
    with pytest.raises(ValueError, match="multiple of heads"):
        tiny.Transformer(width=10, heads=4)
