"""Rank 0 saves to a slow disk every 20 steps."""

import io
import time

import torch
from stopwatch import MENDED, RANK, steps, wrap
from torch import nn


class SlowFile(io.BytesIO):
    def write(self, data):
        time.sleep(len(data) / 2e6)  # fault
        return len(data)


model = wrap(nn.TransformerEncoderLayer(96, 4, 384, 0.0, batch_first=True))
optimizer = torch.optim.AdamW(model.parameters())
for step in steps(105):
    model(torch.randn(16, 64, 96)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 19 and RANK == 0 and not MENDED:
        torch.save([model.state_dict(), optimizer.state_dict()], SlowFile())  # fault
