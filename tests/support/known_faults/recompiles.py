"""A compiled function is compiled again for each new length."""

import random

import torch
from stopwatch import MENDED, RANK, steps, wrap
from torch import nn

torch._dynamo.config.recompile_limit = 100


@torch.compile(backend="aot_eager", dynamic=False)
def loss_of(out):
    return (nn.functional.gelu(out).cumsum(1) - out.tanh()).log_softmax(-1).square().mean()  # fault


model = wrap(nn.Sequential(*[part for _ in range(3) for part in (nn.Linear(256, 256), nn.GELU())]))
optimizer = torch.optim.SGD(model.parameters(), 1e-5)
lengths = random.Random(RANK)
for _ in steps(120):
    length = 64 if MENDED else lengths.randint(40, 64)
    loss_of(model(torch.randn(8, length, 256))).backward()
    optimizer.step()
    optimizer.zero_grad()
