"""Each rank draws a length of its own. Mended, the ranks share each step's tokens evenly."""

import random

import torch
from stopwatch import MENDED, RANK, WORLD, steps, wrap
from torch import nn

model = wrap(nn.Sequential(*[part for _ in range(3) for part in (nn.Linear(256, 256), nn.GELU())]))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
chance = random.Random(0)
for _ in steps(90):
    lengths = [chance.randint(20, 400) for _ in range(WORLD)]
    length = sum(lengths) // WORLD if MENDED else lengths[RANK]
    model(torch.ones(16, length, 256)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
