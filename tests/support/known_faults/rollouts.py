"""Healthy: every rank collects experience without gradients in each step, and then learns from it."""

import torch
from stopwatch import steps, wrap
from torch import nn

policy = nn.Sequential(nn.Linear(128, 512), nn.Tanh(), nn.Linear(512, 128))
model = wrap(policy)
optimizer = torch.optim.Adam(model.parameters())
for _ in steps(50):
    states = [torch.ones(128, 128)]
    with torch.inference_mode():
        for _ in range(90):
            states.append(policy(states[-1]).tanh())
    model(torch.cat(states[::3])).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
