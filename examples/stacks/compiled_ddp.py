"""Trains a compiled network with DDP, and averages the loss over the ranks inside a compiled function.

RANKWISE_LOG_DIR=logs torchrun --nproc-per-node 2 compiled_ddp.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

device = torch.device("cpu")
if torch.accelerator.is_available():
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    device = torch.accelerator.current_accelerator()
dist.init_process_group(dist.get_default_backend_for_device(device))


@torch.compile(fullgraph=True)
def mean_over_ranks(value):
    share = value / dist.get_world_size()
    dist.all_reduce(share)
    return share


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256)).to(device)
model = torch.compile(DistributedDataParallel(model, bucket_cap_mb=1))
optimizer = torch.optim.AdamW(model.parameters())

torch.manual_seed(dist.get_rank())
losses = []
for _ in range(40):
    inputs = torch.randn(256, 256, device=device)
    loss = nn.functional.mse_loss(model(inputs), inputs.sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(mean_over_ranks(loss.detach()).item())

if dist.get_rank() == 0:
    print("losses:", losses)
dist.destroy_process_group()
