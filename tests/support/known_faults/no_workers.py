"""The loader waits for a slow disk in the training process."""

import time

import torch
from stopwatch import MENDED, steps, wrap
from torch import nn


class Files(torch.utils.data.Dataset):
    def __len__(self):
        return 70

    def __getitem__(self, index):
        time.sleep(0.04)  # fault
        return torch.ones(64, 96)


model = wrap(nn.TransformerEncoderLayer(96, 4, 384, 0.0, batch_first=True))
optimizer = torch.optim.AdamW(model.parameters())
batches = iter(torch.utils.data.DataLoader(Files(), num_workers=int(MENDED)))
for _ in steps(70):
    model(next(batches).repeat(48, 1, 1)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
