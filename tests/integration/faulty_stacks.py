"""Small jobs on other projects' stacks, each with one fault or with none. Their delays dwarf the noise.

    python faulty_stacks.py FOLDER STACK JOB...

Importing a stack takes longer than a job, so each rank is a fork of this process. It logs to FOLDER/JOB.
"""

import functools
import gc
import importlib
import multiprocessing
import os
import socket
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import rankwise.comm

PACKAGES = {"trainer": "transformers.trainer", "accelerate": "accelerate"}
WITH_PEERS = {"healthy", "evaluation", "accumulation_sync", "small_calls"}
STEP_S, EVALUATION_S, SAVE_S, PERIOD = 0.04, 0.1, 0.8, 20


class Data(torch.utils.data.Dataset):
    def __init__(self, job, size):
        self.job, self.size, self.reader = job, size, None

    def __len__(self):
        return self.size

    def __getitem__(self, index):  # worker_restart
        if self.job == "worker_restart" and self.reader != os.getpid():
            self.reader = os.getpid()
            time.sleep(0.8)
        time.sleep(0.1 * (self.job == "no_workers"))  # no_workers
        return {"inputs": torch.ones(8 + index * (self.job == "recompile"), 16), "labels": torch.ones(1)}


@torch.compile(backend="eager", dynamic=False)  # recompile
def loss_of(out):
    for _ in range(15):
        out = out.tanh() + 1
    return out.mean()


class SlowDisk:
    """Pickling it takes a known time, in no frame of this file's."""

    def __init__(self, seconds):
        self.__getstate__ = functools.partial(time.sleep, seconds)


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(_, tensor):
        return tensor.clone()

    @staticmethod
    def backward(_, gradient):
        time.sleep(0.002)  # growing_graph
        return gradient


class Model(nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job, self.state = job, torch.zeros(())
        self.layer = nn.Linear(16, 16)
        is_large = job in ("accumulation_sync", "unfused_optimizer")
        self.table = nn.Parameter(torch.ones(2**22 if is_large else 1))

    def forward(self, inputs, labels=None):
        is_quick = self.job in ("accumulation_sync", "unfused_optimizer", "small_calls", "oversubscription")
        time.sleep(STEP_S * (not is_quick) if torch.is_grad_enabled() else EVALUATION_S)
        out = self.layer(inputs) * self.table[0]
        if self.job == "debug_mode":
            for _ in range(60):
                out = out.tanh()
        if self.job == "oversubscription":
            out = out + torch.ones(2**21).sin().sin().mean()
        if self.job == "growing_graph":
            self.state = SlowBackward.apply(self.state / 2 + self.table.sum())
            out = out + self.state
        return {"loss": loss_of(out) if self.job == "recompile" else out.square().mean()}


def optimizer_of(job, model):
    optimizer = (torch.optim.AdamW if job == "unfused_optimizer" else torch.optim.SGD)(
        model.parameters(), 1e-3
    )
    disk = SlowDisk({"checkpoint": SAVE_S, "healthy": SAVE_S / 4}.get(job, 0))
    optimizer.register_state_dict_post_hook(lambda _, state: state | {"disk": disk})
    return optimizer


def steps_of(job):
    return 4 * PERIOD + 5 if job in ("healthy", "checkpoint", "evaluation") else 40


def data_of(job):
    return Data(job, 8 if job == "worker_restart" else 40 if job == "recompile" else 400)


def after_step(job, step, model):
    if job == "explicit_collect":
        gc.collect()  # explicit_collect
    if job == "evaluation" and step % PERIOD == 0 and dist.get_rank() == 0:
        with torch.no_grad():
            for batch in DataLoader(Data(job, 10)):
                model(**batch)  # evaluation


def trainer(job):
    import transformers

    class Callback(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after_step(job, state.global_step, model)

    class Trainer(transformers.Trainer):
        def compute_loss(self, *args, **options):
            loss = super().compute_loss(*args, **options)
            for _ in range(30):
                self.accelerator.gather(loss.detach())  # trainer small_calls
            return loss

    accumulates = job == "accumulation_sync"
    arguments = transformers.TrainingArguments(
        "output",
        max_steps=steps_of(job) // (1 + accumulates),
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        eval_strategy="steps" if job == "healthy" else "no",
        save_strategy="steps" if job in ("healthy", "checkpoint") else "no",
        eval_steps=PERIOD,
        save_steps=PERIOD,
        dataloader_num_workers=int(job == "worker_restart"),
        gradient_accumulation_steps=4 if accumulates else 1,
        accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": accumulates}},
        max_grad_norm=0,
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    model = Model(job)
    torch.autograd.set_detect_anomaly(job == "debug_mode")
    own = (Trainer if job == "small_calls" else transformers.Trainer)(
        model,
        arguments,
        train_dataset=data_of(job),
        eval_dataset=Data(job, 16),
        optimizers=(optimizer_of(job, model), None),
        callbacks=[Callback()],
    )
    if job == "growing_graph":
        own.accelerator.backward = lambda loss, **_: loss.backward(retain_graph=True)
    own.train()  # trainer


def lightning(job):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.automatic_optimization = Model(job), job != "accumulation_sync"

        def training_step(self, batch, index):
            loss = self.model(**batch)["loss"]
            for number in range(30 * (job == "small_calls")):
                self.log(f"number {number}", loss, sync_dist=True, batch_size=1)  # lightning small_calls
            if self.automatic_optimization:
                return loss
            self.manual_backward(loss)  # lightning accumulation_sync
            if index % 4 == 3:
                self.optimizers().step()
                self.optimizers().zero_grad()
            return None

        def backward(self, loss):
            loss.backward(retain_graph=job == "growing_graph")

        def validation_step(self, batch):
            self.log("loss", self.model(**batch)["loss"], sync_dist=True, batch_size=1)

        def on_train_batch_end(self, *_):
            after_step(job, self.global_step, self.model)

        def configure_optimizers(self):
            return optimizer_of(job, self)

    if job != "growing_graph":
        del Module.backward
    saves, size = job in ("healthy", "checkpoint"), int(os.environ.get("WORLD_SIZE", 1))
    own = lightning.Trainer(
        accelerator="cpu",
        devices=size,
        strategy="ddp" if size > 1 else "auto",
        max_steps=steps_of(job) // (1 + (job == "accumulation_sync")),
        val_check_interval=PERIOD if job == "healthy" else None,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=PERIOD)] * saves,
        enable_checkpointing=saves,
        detect_anomaly=job == "debug_mode",
        enable_progress_bar=False,
        log_every_n_steps=1,
    )
    loader = DataLoader(data_of(job), num_workers=int(job == "worker_restart"))
    own.fit(Module(), loader, DataLoader(Data(job, 16)) if job == "healthy" else None)  # lightning


def accelerate(job):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Model(job)
    model, optimizer, loader = accelerator.prepare(model, optimizer_of(job, model), DataLoader(data_of(job)))
    for step, batch in zip(range(1, steps_of(job)), loader, strict=False):
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()
        if step % PERIOD == 0:
            accelerator.save_state("output")  # accelerate


def deepspeed(job):
    import deepspeed

    model, config = Model(job), {"train_micro_batch_size_per_gpu": 1}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_of(job, model), config=config)
    for step, batch in zip(range(1, steps_of(job)), DataLoader(data_of(job)), strict=False):
        engine.backward(engine(**batch)["loss"])
        engine.step()
        if step % PERIOD == 0:
            engine.save_checkpoint("output")  # deepspeed


def run_rank(folder, stack, job, env):
    os.environ.update(env)
    os.chdir(folder)
    torch.set_num_threads(4 * os.cpu_count() if job == "oversubscription" else 1)
    torch._dynamo.config.recompile_limit = 100
    rankwise.comm.configure(log_dir="logs")
    globals()[stack](job)
    if dist.is_initialized():
        dist.destroy_process_group()


def start(folder, stack, job):
    os.makedirs(folder := os.path.join(folder, job))
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    size = 2 if job in WITH_PEERS else int(stack == "deepspeed")
    env |= {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": "lo"}
    envs = [env | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(size)] or [{}]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=run_rank, args=(folder, stack, job, own)) for own in envs]
    for rank in ranks:
        rank.start()
    return ranks


if __name__ == "__main__":
    folder, stack, *jobs = sys.argv[1:]
    importlib.import_module(PACKAGES.get(stack, stack))
    gc.freeze()
    _alive = [[] for _ in range(300_000)]  # for a collection to go through
    started = []
    for job in jobs:
        started += start(folder, stack, job)
        for rank in started[:-5]:
            rank.join()
    for rank in started:
        rank.join()
    sys.exit(any(rank.exitcode for rank in started))
