"""Distributed training that names no vendor."""

import time
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import rankwise.comm as dist
from rankwise._demo.model import LanguageModel
from rankwise._demo.text import CONTEXT
from rankwise.accelerator import get_accelerator

BATCH = 16


def train(text: bytes, steps: int, strategy: str, delay: float = 0.0) -> Iterator[float]:
    """Yield each step's loss, averaged over the ranks. `delay` makes this rank slow, in seconds per step."""
    accelerator = get_accelerator()
    device = accelerator.current_device_name()
    torch.manual_seed(0)
    model = distribute(LanguageModel().to(device), strategy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for batch in batches(text, steps):
        time.sleep(delay)
        loss = model(batch.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        accelerator.mark_step()

        total = loss.detach()
        dist.all_reduce(total, log_name="loss")
        dist.step()
        yield total.item() / dist.get_world_size()


def distribute(model: LanguageModel, strategy: str) -> nn.Module:
    if strategy == "ddp":
        return DistributedDataParallel(model)
    mesh = dist.initialize_mesh_device((dist.get_world_size(),), ("data",))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def batches(text: bytes, steps: int) -> Iterator[torch.Tensor]:
    """Random passages, different on each rank."""
    passages = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)
    random = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(steps):
        yield passages[torch.randint(len(passages), (BATCH,), generator=random)].long()
