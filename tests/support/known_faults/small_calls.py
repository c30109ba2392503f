"""Sixty metrics are reduced one by one in every step."""

import torch
from stopwatch import MENDED, steps, wrap
from torch import nn

model = wrap(nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 60)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in steps(120):
    losses = model(torch.randn(2048, 256)).square().mean(0)
    losses.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    metrics = losses.detach().clone()
    for metric in [metrics] if MENDED else metrics:
        torch.distributed.all_reduce(metric)  # fault
