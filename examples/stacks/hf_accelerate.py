"""Fine-tunes distilgpt2's last block with Accelerate, accumulating gradients over two batches.

RANKWISE_LOG_DIR=logs accelerate launch --multi_gpu --num_processes 2 hf_accelerate.py
"""

from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

MODEL = "distilbert/distilgpt2"

set_seed(0)
accelerator = Accelerator(cpu=not torch.accelerator.is_available(), gradient_accumulation_steps=2)
tokens = AutoTokenizer.from_pretrained(MODEL)(topics["specialnames"], verbose=False).input_ids
loader = DataLoader(torch.tensor(tokens).unfold(0, 16, 16)[:64], shuffle=True)

model = AutoModelForCausalLM.from_pretrained(MODEL).train().requires_grad_(False)
optimizer = torch.optim.AdamW(model.transformer.h[-1].requires_grad_().parameters(), lr=1e-4)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

losses = []
for batch in loader:
    with accelerator.accumulate(model):
        loss = model(batch, labels=batch).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    if accelerator.sync_gradients:
        losses.append(accelerator.gather(loss.detach()).mean().item())

accelerator.print("losses:", losses)
accelerator.end_training()
