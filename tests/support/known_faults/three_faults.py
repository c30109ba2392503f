"""Rank 1's loader is slow, rank 0 uploads a report every 25 steps, and all collect garbage every fifth."""

import gc
import time

import torch
from stopwatch import MENDED, RANK, steps, wrap
from torch import nn


class Files(torch.utils.data.Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        time.sleep(0.03 * (RANK == 1 and not MENDED))  # fault
        return torch.ones(48, 64, 96)


def upload_report():
    time.sleep(0.7)  # fault


model = wrap(nn.TransformerEncoderLayer(96, 4, 384, 0.0, batch_first=True))
optimizer = torch.optim.AdamW(model.parameters())
batches = iter(torch.utils.data.DataLoader(Files(), None))
for step in steps(80):
    model(next(batches)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 25 == 22 and RANK == 0 and not MENDED:
        upload_report()
    if step % 5 == 4 and not MENDED:
        gc.collect()  # fault
