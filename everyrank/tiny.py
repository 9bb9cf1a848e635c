"""The ladder's small transformer, which the lessons on large models share, and text for it.

It is an ordinary ``nn.Module`` that knows nothing of ranks: splitting it is the lessons' subject.
"""

import functools
from typing import TYPE_CHECKING

import torch

from everyrank._base.lessons import ROOT

# The ladder must run without this package, so the model's one source is there.
__path__ = [str(ROOT / "examples" / "ladder")]
if TYPE_CHECKING:
    from examples.ladder.model import MLP, VOCABULARY, Attention, Block, Embed, Transformer
    from examples.ladder.model import next_token_loss as loss
else:
    from everyrank.tiny.model import MLP, VOCABULARY, Attention, Block, Embed, Transformer  # noqa: F401
    from everyrank.tiny.model import next_token_loss as loss

__all__ = ["VOCABULARY", "Block", "Transformer", "decode", "encode", "loss", "text_batches"]


def encode(text: str) -> torch.Tensor:
    """Return a token for each character. One outside ASCII becomes a question mark."""
    return torch.tensor(list(text.encode("ascii", "replace")), dtype=torch.int64)


def decode(tokens: torch.Tensor) -> str:
    """Return the text of a row of tokens."""
    return "".join(map(chr, tokens.tolist()))


def text_batches(
    steps: int, batch_size: int, length: int = 64, seed: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return inputs and targets, each of shape (steps, batch_size, length), on the CPU.

    They are random passages of the Python language reference, which comes with Python as the text
    behind ``help()``. It differs a little between Python's versions.
    """
    text = _corpus()
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(text) - length, (steps, batch_size, 1), generator=generator)
    passages = text[starts + torch.arange(length + 1)]
    return passages[..., :-1].contiguous(), passages[..., 1:].contiguous()


@functools.cache
def _corpus() -> torch.Tensor:
    from pydoc_data.topics import topics

    words = " ".join(topics.values()).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").split()
    # Leaves out the rules of tables and headings.
    return encode(" ".join(word for word in words if any(map(str.isalnum, word))))
