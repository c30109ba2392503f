"""A state is carried from batch to batch and never detached, so each step is slower than the last."""

import torch
from stopwatch import MENDED, steps, wrap
from torch import nn

model = wrap(nn.Linear(64, 128))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
state = torch.zeros(512, 128)
for _ in steps(300):
    state = torch.tanh(model(torch.randn(512, 64)) + 0.99 * state)
    state.square().mean().backward(retain_graph=True)  # fault
    optimizer.step()
    optimizer.zero_grad()
    if MENDED:
        state = state.detach()
