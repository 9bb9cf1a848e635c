"""Text to train on: sums, such as "37 plus 5 is 42. ", written out as needed."""

import random

import torch
from torch.utils.data import TensorDataset


def make_data(passages: int, length: int) -> TensorDataset:
    """Return passages of ``length`` tokens, each with its targets: the tokens one place later."""
    chance, text = random.Random(0), bytearray()  # Every rank writes the same text.
    while len(text) <= passages * length:
        a, b = chance.randrange(100), chance.randrange(100)
        text += f"{a} plus {b} is {a + b}. ".encode()
    tokens = torch.frombuffer(text, dtype=torch.uint8)[: passages * length + 1].long()
    return TensorDataset(tokens[:-1].view(passages, length), tokens[1:].view(passages, length))
