"""Distributed training that names no vendor."""

import time
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

import rankwise.comm as dist
from rankwise._demo.model import LanguageModel
from rankwise._demo.text import CONTEXT
from rankwise.accelerator import get_accelerator

BATCH = 16


def train(text: bytes, steps: int, strategy: str, delay: float = 0.0) -> Iterator[float]:
    """Yield each step's loss, averaged over the ranks. `delay` slows this rank's loader, in seconds."""
    accelerator = get_accelerator()
    device = accelerator.current_device_name()
    torch.manual_seed(0)
    model = distribute(LanguageModel().to(device), strategy)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for batch in DataLoader(Passages(text, steps, delay), batch_size=None):
        loss = model(batch.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        accelerator.mark_step()

        total = loss.detach()
        dist.all_reduce(total, log_name="loss")
        yield total.item() / dist.get_world_size()


def distribute(model: LanguageModel, strategy: str) -> nn.Module:
    if strategy == "ddp":
        return DistributedDataParallel(model)
    mesh = dist.initialize_mesh_device((dist.get_world_size(),), ("data",))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


class Passages(Dataset[torch.Tensor]):
    """An item is a batch of random passages, different on each rank. `delay` stands for a slow disk."""

    def __init__(self, text: bytes, steps: int, delay: float) -> None:
        self._passages = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)
        self._random = torch.Generator().manual_seed(dist.get_rank())
        self._steps, self._delay = steps, delay

    def __len__(self) -> int:
        return self._steps

    def __getitem__(self, index: int) -> torch.Tensor:
        if self._delay:
            time.sleep(self._delay)
        return self._passages[torch.randint(len(self._passages), (BATCH,), generator=self._random)].long()
