"""One small training job on each of four stacks, with a slow loader or a slow forward pass on rank 1.

    torchrun --nproc-per-node 2 slow_stacks.py trainer|lightning|deepspeed|fsdp loader|forward [traceml]

It does not import rankwise. The last argument marks the steps for TraceML, which needs that in a plain loop.
"""

import contextlib
import os
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

STACK, FAULT, *MARKS = sys.argv[1:]
STEPS, IS_SLOW = 60, os.environ["RANK"] == "1"


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 2 * STEPS

    def __getitem__(self, index):
        time.sleep(0.06 * (IS_SLOW and FAULT == "loader"))
        return {"inputs": torch.randn(256, 256)}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256))

    def forward(self, inputs):
        time.sleep(0.06 + 0.06 * (IS_SLOW and FAULT == "forward"))
        return {"loss": self.layers(inputs).square().mean()}


def trainer():
    from transformers import Trainer, TrainingArguments

    with tempfile.TemporaryDirectory() as folder:
        options = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": True}
        arguments = TrainingArguments(folder, max_steps=STEPS, per_device_train_batch_size=1, **options)
        Trainer(Model(), arguments, train_dataset=Data()).train()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **options).fit(
        Module(), DataLoader(Data())
    )


def loop(model, backward, step):
    if MARKS:
        import traceml_ai

        traceml_ai.init(mode="auto")
    for batch in DataLoader(Data(), sampler=range(STEPS)):
        with traceml_ai.trace_step(model) if MARKS else contextlib.nullcontext():
            backward(model(**batch)["loss"])
            step()


def deepspeed():
    import deepspeed

    optimizer = {"type": "AdamW", "params": {"torch_adam": True}}
    config = {"train_micro_batch_size_per_gpu": 1, "optimizer": optimizer, "zero_optimization": {"stage": 2}}
    model = Model()
    groups = [{"params": layer.parameters()} for layer in model.layers[::2]]
    engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=config)
    loop(engine, engine.backward, engine.step)


def fsdp():
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model = fully_shard(Model(), mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters())
    loop(model, torch.Tensor.backward, lambda: (optimizer.step(), optimizer.zero_grad()))


if __name__ == "__main__":
    globals()[STACK]()
    dist.destroy_process_group()
