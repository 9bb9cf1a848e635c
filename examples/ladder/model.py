"""A small transformer. It is an ordinary ``nn.Module``, and knows nothing of ranks."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy, gelu, scaled_dot_product_attention

VOCABULARY = 128
"""A token is an ASCII character."""


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.head_size = width // heads
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, bias=False) for _ in range(4)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # The number of heads follows from the projections' width, so a rank may hold only some.
        q, k, v = (
            projection(x).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for projection in (self.query, self.key, self.value)
        )
        return self.out(self.attend(q, k, v).transpose(1, 2).flatten(2))

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        """Causal attention, on tensors of shape (batch, heads, tokens, head size)."""
        return scaled_dot_product_attention(q, k, v, is_causal=True)


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(gelu(self.up(x)))


class Block(nn.Module):
    """``attention`` and then ``mlp``, each behind a LayerNorm and with a residual connection.

    Their linear layers are ``attention.query``, ``.key``, ``.value`` and ``.out``, and ``mlp.up``
    and ``.down``. None has a bias.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(
                f"width must be a multiple of heads, but they are {width} and {heads}."
            )
        self.attention_norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.mlp_norm, self.mlp = nn.LayerNorm(width), MLP(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Embed(nn.Module):
    def __init__(self, width: int, length: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(length, width)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor | None = None) -> torch.Tensor:
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.tokens(tokens) + self.positions(positions)


class Transformer(nn.Module):
    """Maps tokens of shape (batch, tokens) to logits for the token that follows each.

    It runs ``embed``, the ``blocks``, ``norm`` and ``head``. ``blocks`` is a ``ModuleDict`` with
    keys ``"0"``, ``"1"`` and so on, so that a block keeps its name when others are deleted. Any of
    the other three can be replaced by ``nn.Identity()``. ``length`` is the most tokens in a row.
    """

    def __init__(self, width: int = 64, depth: int = 4, heads: int = 4, length: int = 64) -> None:
        super().__init__()
        self.embed: nn.Module = Embed(width, length)
        self.blocks = nn.ModuleDict({str(index): Block(width, heads) for index in range(depth)})
        self.norm: nn.Module = nn.LayerNorm(width)
        self.head: nn.Module = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, x: torch.Tensor, positions: torch.Tensor | None = None) -> torch.Tensor:
        """``positions`` says where in the text the tokens are, if they are not its first."""
        x = self.embed(x) if positions is None else self.embed(x, positions)
        for block in self.blocks.values():
            x = block(x)
        return self.head(self.norm(x))


def next_token_loss(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the mean cross-entropy per token."""
    return cross_entropy(logits.flatten(0, 1), targets.flatten())
