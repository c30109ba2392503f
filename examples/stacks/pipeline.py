"""Trains a network that is cut into one stage for each rank, with one of torch's pipeline schedules.

RANKWISE_LOG_DIR=logs torchrun --nproc-per-node 2 pipeline.py [--schedule gpipe|1f1b]
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

SCHEDULES = {"gpipe": ScheduleGPipe, "1f1b": Schedule1F1B}

parser = argparse.ArgumentParser()
parser.add_argument("--schedule", choices=SCHEDULES, default="1f1b")
options = parser.parse_args()

device = torch.device("cpu")
if torch.accelerator.is_available():
    torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    device = torch.accelerator.current_accelerator()
dist.init_process_group(dist.get_default_backend_for_device(device))
rank, stages = dist.get_rank(), dist.get_world_size()

torch.manual_seed(rank)
layers = nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256)).to(device)
stage = PipelineStage(layers, rank, stages, device)
schedule = SCHEDULES[options.schedule](stage, n_microbatches=4, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.AdamW(layers.parameters())

torch.manual_seed(0)  # the first stage's inputs and the last stage's targets must be of the same batch
losses = []
for _ in range(40):
    inputs = torch.randn(256, 256, device=device)
    if stage.is_first:
        schedule.step(inputs)
    elif stage.is_last:
        schedule.step(target=inputs.sin(), losses=(parts := []))
        losses.append(torch.stack(parts).mean().item())
    else:
        schedule.step()
    optimizer.step()
    optimizer.zero_grad()

if stage.is_last:
    print("losses:", losses)
dist.destroy_process_group()
