"""Every rank's loader reads from a slow disk, and from step 30 rank 1 also computes twice."""

import time

import torch
from stopwatch import MENDED, RANK, steps, wrap
from torch import nn


class Files(torch.utils.data.Dataset):
    def __len__(self):
        return 70

    def __getitem__(self, index):
        time.sleep(0 if MENDED else 0.025)  # fault
        return torch.ones(48, 64, 96)


class Model(nn.TransformerEncoderLayer):
    def forward(self, batch, twice):
        out = super().forward(batch)
        return out + super().forward(batch) if twice else out  # fault


model = wrap(Model(96, 4, 384, 0.0, batch_first=True))
optimizer = torch.optim.AdamW(model.parameters())
batches = iter(torch.utils.data.DataLoader(Files(), None))
for step in steps(70):
    model(next(batches), RANK == 1 and step >= 30 and not MENDED).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
