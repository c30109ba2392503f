"""Every rank starts as many threads as the host has cores."""

import os

import torch
from stopwatch import MENDED, WORLD, steps, wrap
from torch import nn

torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // (WORLD if MENDED else 1)))
model = wrap(nn.Sequential(*[part for _ in range(4) for part in (nn.Linear(256, 256), nn.GELU())]))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in steps(80):
    model(torch.randn(1024, 256)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
