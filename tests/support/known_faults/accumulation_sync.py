"""Gradients are reduced in each of the 8 backward passes of a step."""

import contextlib

import torch
from stopwatch import MENDED, steps, wrap
from torch import nn

model = wrap(nn.Sequential(*[nn.Linear(1024, 1024) for _ in range(4)]))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in steps(27):
    for part in range(8):
        with model.no_sync() if MENDED and part < 7 else contextlib.nullcontext():
            model(torch.randn(16, 1024)).square().mean().backward()  # fault
    optimizer.step()
    optimizer.zero_grad()
