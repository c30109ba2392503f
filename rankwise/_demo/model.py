"""A small transformer that predicts the next byte."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rankwise._demo.text import CONTEXT

WIDTH, HEADS, LAYERS = 96, 4, 2


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.to_qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.from_heads = nn.Linear(WIDTH, WIDTH)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.to_qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.from_heads(heads.transpose(1, 2).flatten(2))
        output: Tensor = x + self.feed_forward(x)
        return output


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each of `tokens` from those before it."""
        logits = self.head(self.blocks(self.embedding(tokens[:, :-1]) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
