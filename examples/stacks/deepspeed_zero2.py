"""Trains a small network with DeepSpeed's engine, which shards gradients and optimizer state (ZeRO stage 2).

RANKWISE_LOG_DIR=logs deepspeed --num_gpus 2 deepspeed_zero2.py
"""

import deepspeed
import torch
from torch import nn

CONFIG = {
    "train_micro_batch_size_per_gpu": 256,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "torch_adam": True}},
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 600_000},
}

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256))
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=CONFIG)

torch.manual_seed(engine.global_rank)
losses = []
for _ in range(40):
    inputs = torch.randn(256, 256, device=engine.device)
    loss = nn.functional.mse_loss(engine(inputs), inputs.sin())
    engine.backward(loss)
    engine.step()
    losses.append(loss.item())

if engine.global_rank == 0:
    print("losses:", losses)
torch.distributed.destroy_process_group()
