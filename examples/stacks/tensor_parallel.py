"""Trains a block whose weights are split over the ranks, with torch's tensor and sequence parallelism.

RANKWISE_LOG_DIR=logs torchrun --nproc-per-node 2 tensor_parallel.py [--compile]

With --compile, the all-gathers and reduce-scatters are inside the compiled graphs.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

parser = argparse.ArgumentParser()
parser.add_argument("--compile", action="store_true")
options = parser.parse_args()

device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
mesh = init_device_mesh(device.type, (int(os.environ["WORLD_SIZE"]),))

torch.manual_seed(0)
model = nn.Sequential(nn.LayerNorm(256), nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256)).to(device)
plan = {
    "0": SequenceParallel(sequence_dim=0),
    "1": ColwiseParallel(input_layouts=Shard(0)),
    "3": RowwiseParallel(output_layouts=Shard(0)),
}
parallelize_module(model, mesh, plan)
optimizer = torch.optim.AdamW(model.parameters())
if options.compile:
    model = torch.compile(model, fullgraph=True)

torch.manual_seed(dist.get_rank())
losses = []
for _ in range(40):
    inputs = torch.randn(256, 256, device=device)
    loss = nn.functional.mse_loss(model(inputs), inputs.sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

if dist.get_rank() == 0:
    print("losses:", losses)
dist.destroy_process_group()
