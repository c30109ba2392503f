"""Fine-tunes distilgpt2 on Python's reference manual with Hugging Face's Trainer.

RANKWISE_LOG_DIR=logs accelerate launch --multi_gpu --num_processes 2 hf_trainer.py
"""

import tempfile
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

MODEL = "distilbert/distilgpt2"

set_seed(0)
tokens = AutoTokenizer.from_pretrained(MODEL)(topics["specialnames"], verbose=False).input_ids
rows = torch.tensor(tokens).unfold(0, 32, 32)

with tempfile.TemporaryDirectory() as output_dir:
    trainer = Trainer(
        model=AutoModelForCausalLM.from_pretrained(MODEL),
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        args=TrainingArguments(
            output_dir,
            max_steps=12,
            per_device_train_batch_size=1,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=not torch.accelerator.is_available(),
        ),
    )
    trainer.train()

if trainer.is_world_process_zero():
    print("losses:", [entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
trainer.accelerator.end_training()
