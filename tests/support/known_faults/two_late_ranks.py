"""Each rank is late at a line of its own, so mending both gains only the longer delay."""

import time

import torch
from stopwatch import MENDED, RANK, steps, wrap
from torch import nn


def log_metrics():
    time.sleep(0 if MENDED else 0.03)


def draw_samples():
    time.sleep(0 if MENDED else 0.03)


model = wrap(nn.Sequential(*[nn.Linear(512, 512) for _ in range(4)]))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in steps(80):
    model(torch.randn(768, 512)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    draw_samples() if RANK else log_metrics()
