"""A clean-up after every step."""

import gc

import torch
from stopwatch import MENDED, steps, wrap
from torch import nn

model = wrap(nn.Sequential(*[nn.Linear(512, 512) for _ in range(4)]))
optimizer = torch.optim.AdamW(model.parameters())
for _ in steps(42):
    model(torch.randn(1500, 512)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if not MENDED:
        gc.collect()  # fault
