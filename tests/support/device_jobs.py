"""Training on one GPU, real or fake, with one fault planted for each case.

The fake driver's kernels take no time, so the device's work is planted too. Nothing here imports rankwise.
"""

import contextlib
import gc
import inspect
import json
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

from support import fake_cuda
from support.cuda_jobs import Busy

SIGNALS = {
    own["case"]: own
    for own in map(json.loads, (Path(__file__).parent / "h200_signals.jsonl").read_text().splitlines())
}
"""What a trial sampler and NVML read beside a transformer on an H200, with each of these faults planted."""
FAKE = fake_cuda.is_loaded()
GIB = 2**30

_NEIGHBOUR = (
    "import torch; x = torch.randn(8192, 8192, device='cuda', dtype=torch.bfloat16); x @ x\n"
    "print(flush=True); input()\nwhile True: (x @ x)[0, 0].item()"
)


def line_of(case):
    lines, first = inspect.getsourcelines(sys.modules[__name__])
    return next(number for number, text in enumerate(lines, first + 1) if f"# fault: {case}\n" in text)


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.ms, self.scale = case, 2.5, nn.Parameter(torch.ones(64, device="cuda"))
        width = 4096 if case == "float32" else 1
        self.wide = nn.Linear(width, width, device="cuda")

    def forward(self, x):
        if self.case == "float32":
            x = x + self.wide(torch.ones(8192, 4096, device="cuda")).mean()
        if self.case == "small":
            for _ in range(400):
                x = x * self.scale
            return x.sum()
        for _ in range(4):
            x = Busy.apply(x * self.scale, self.ms)
            if self.case == "syncs":
                for row in x:
                    if row.isnan().any():  # fault: syncs
                        raise FloatingPointError
            if self.case == "sleeps":
                time.sleep(0.02)  # fault: sleeps
        return x.sum()


class Data(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 10**6

    def __getitem__(self, index):  # fault: loader
        time.sleep(self.seconds)
        return index


def misbehave(case, step, model, kept):
    if case == "grad_norms":
        kept[:] = [(model.scale.grad * 2).norm().item() for _ in range(600)]  # fault: grad_norms
    if case == "empty_cache":
        kept[:] = [torch.empty(2**24, device="cuda") for _ in range(32)]
        kept.clear()
        torch.cuda.empty_cache()  # fault: empty_cache
    if case == "retries":
        torch.empty(2 * GIB + step * 2**23, dtype=torch.uint8, device="cuda")  # fault: retries
    if case == "copies":
        kept[:] = kept or [torch.ones(2**26)]
        kept[0].to("cuda")  # fault: copies
    if case == "collect":
        gc.collect()  # fault: collect
    if case == "neighbour" and step == 30:
        if FAKE:
            model.ms *= 2.5
            fake_cuda.set_readings(others=60)
        else:
            print(file=kept[0].stdin, flush=True)
    if case == "throttled" and step == 30:
        model.ms *= 2
        fake_cuda.set_readings(clock=990, throttle_reasons=0x40, temperature=88)


@contextlib.contextmanager
def _set_up(case, kept):
    with contextlib.ExitStack() as undo:
        if FAKE:
            read = SIGNALS.get(case, SIGNALS["healthy"])
            names = "GRAPHICS_UTIL", "ANY_TENSOR_UTIL", "FP32_UTIL"
            fake_cuda.set_readings(**{name: read["counters"][name] for name in names})
            fake_cuda.set_readings(processes=read["processes"], others=0, clock=1980, throttle_reasons=0)
            fake_cuda.set_free_time(0.001 if case == "empty_cache" else 0.04)
            undo.callback(fake_cuda.set_free_time, 0)
        elif case == "neighbour":
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            kept.append(undo.enter_context(subprocess.Popen([sys.executable, "-c", _NEIGHBOUR], **pipes)))
            undo.callback(kept[0].kill)
            kept[0].stdout.readline()
        if case == "retries":
            total = torch.cuda.get_device_properties(0).total_memory
            torch.cuda.set_per_process_memory_fraction(4 * GIB / total)
            undo.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
        undo.enter_context(torch.autograd.set_detect_anomaly(case == "anomaly"))
        yield


def train(case, seconds=2.0, least_steps=20):
    """Milliseconds a step. `healthy` computes for 30 ms, and is the twin of most cases."""
    kept, model = [], Model("small" if case == "anomaly" else case)
    optimizer, began = torch.optim.SGD(model.parameters(), lr=0.0), None
    batch = torch.zeros(128, 64, device="cuda")
    with _set_up(case, kept):
        for step, _ in enumerate(torch.utils.data.DataLoader(Data(0.1 * (case == "loader")))):
            loss = model(batch)
            loss.backward()
            optimizer.step()
            misbehave(case, step, model, kept)
            if step % 5 == 1:
                loss.item()
                began = began or time.perf_counter()
                if step > least_steps and (elapsed := time.perf_counter() - began) > seconds:
                    break
    return elapsed / (step - 1) * 1e3
