"""Rank 0 evaluates alone, with no loader. Mended, the ranks share it, which is healthy."""

import torch
from stopwatch import MENDED, RANK, WORLD, steps, wrap
from torch import nn

network = nn.TransformerEncoderLayer(96, 4, 384, 0.0, batch_first=True)
model = wrap(network)
optimizer = torch.optim.AdamW(model.parameters())


@torch.no_grad()
def estimate_loss(batches):
    return [network(torch.randn(16, 64, 96)).square().mean().item() for _ in range(batches)]  # fault


for step in steps(130):
    if step % 20 == 19 and (MENDED or RANK == 0):
        estimate_loss(160 // (WORLD if MENDED else 1))
    model(torch.randn(16, 64, 96)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
