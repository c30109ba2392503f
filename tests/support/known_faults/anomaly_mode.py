"""A debugging switch was left on."""

import torch
from stopwatch import MENDED, steps, wrap
from torch import nn

torch.autograd.set_detect_anomaly(not MENDED)
model = wrap(nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 4))
optimizer = torch.optim.AdamW(model.parameters())
for _ in steps(80):
    model(torch.randn(8, 32, 64)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
