"""The loader's worker starts anew in each epoch, and takes half a second over it."""

import time

import torch
from stopwatch import MENDED, steps, wrap
from torch import nn


def open_archives(worker):
    time.sleep(0.5)


model = wrap(nn.Sequential(nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 8)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(
    torch.randn(25 * 16, 512), 16, num_workers=1, worker_init_fn=open_archives, persistent_workers=MENDED
)
for _ in steps(9, warmup=1):
    for batch in loader:  # fault
        model(batch.repeat(96, 1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
