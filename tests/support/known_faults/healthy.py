"""Fixed shapes, and nothing to mend."""

import torch
from stopwatch import steps, wrap
from torch import nn

model = wrap(nn.TransformerEncoderLayer(96, 4, 384, 0.0, batch_first=True))
optimizer = torch.optim.AdamW(model.parameters())
for _ in steps(100):
    model(torch.randn(48, 64, 96)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
