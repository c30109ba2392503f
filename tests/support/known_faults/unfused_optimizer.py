"""A wide model with small batches, whose step is mostly AdamW's."""

import torch
from stopwatch import MENDED, steps
from torch import nn

model = nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(6)])
optimizer = torch.optim.AdamW(model.parameters(), fused=MENDED)
for _ in steps(80):
    model(torch.randn(8, 1024)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
