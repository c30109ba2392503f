"""The program that each rank of `rankwise doctor --check` runs. It writes its results to a file."""

import json
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch

import rankwise.comm as dist
from rankwise.accelerator import get_accelerator
from rankwise.accelerator._common.errors import summarize
from rankwise.cli._checkup.device_checks import DEVICE_CHECKS
from rankwise.cli._checkup.logger_checks import LOGGER_CHECKS
from rankwise.testing._accelerator_checks import CHECKS, expect

TIMEOUT = timedelta(minutes=10)
INDEPENDENT = {*CHECKS, *DEVICE_CHECKS, *LOGGER_CHECKS}
"""The checks after whose failure the ranks are still in step."""
_STEPS = 8


def _start_up() -> str:
    dist.init_distributed(verbose=False, timeout=TIMEOUT / 5)
    return f"{get_accelerator().current_device_name()} over {dist.get_backend()}"


def _collectives() -> None:
    from rankwise.testing import check_backend

    check_backend()


def _one_result() -> None:
    device, size, rank = get_accelerator().current_device_name(), dist.get_world_size(), dist.get_rank()
    tokens = torch.tensor([2**24 + 1], device=device)
    dist.all_reduce(tokens)
    expect(tokens.item() == size * (2**24 + 1), f"an int64 sum must be exact, and gave {tokens.item()}")
    mean = torch.tensor([float(rank)], device=device)
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    expect(mean.item() == (size - 1) / 2, f"AVG of the ranks gave {mean.item()}")
    short = torch.tensor([rank - 7], dtype=torch.int16, device=device)
    dist.broadcast(short, src=0)
    expect(short.item() == -7, f"a broadcast of -7 as int16 gave {short.item()}")


def _logged_training() -> str:
    accelerator = get_accelerator()
    device = accelerator.current_device_name()
    torch.manual_seed(dist.get_rank())
    inputs = torch.randn(64, 32).to(device)
    layers = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 32))
    model = torch.nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    dist.configure(enabled=True)
    dist.reset_log()
    losses = []
    for _ in range(_STEPS):
        loss = torch.nn.functional.mse_loss(model(inputs), inputs)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        accelerator.mark_step()
        dist.step()
        losses.append(loss.item())
    accelerator.synchronize()
    summary = dist.log_summary(show_straggler=True, return_dict=True, print_log=False) or {}
    weights: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(weights, next(layers.parameters()).detach().cpu().tolist())

    rows = summary["summary"].get("all_reduce", {}).values()
    count, total_ms = (sum(row[key] for row in rows) for key in ("count", "total_latency_ms"))
    expect(losses[-1] < losses[0], f"the loss must fall, and went from {losses[0]:.3f} to {losses[-1]:.3f}")
    expect(weights.count(weights[0]) == len(weights), "every rank must end with the same weights")
    expect(count == _STEPS, f"{_STEPS} steps must log {_STEPS} all_reduce calls, not {count}")
    expect(total_ms > 0, "the all_reduce calls must be timed")
    expect(summary["stragglers"] and not summary["problems"], f"the ranks must agree: {summary['problems']}")
    return f"loss {losses[0]:.3f} to {losses[-1]:.3f}; {count} all_reduce calls in {total_ms:.2f} ms"


def all_checks() -> dict[str, Callable[[], str | None]]:
    suite = {topic: partial(check, get_accelerator()) for topic, check in CHECKS.items()}
    together = {"collectives": _collectives, "one result": _one_result, "logged training": _logged_training}
    return {"start-up": _start_up, **suite, **together, **DEVICE_CHECKS, **LOGGER_CHECKS}


def _run_rank(folder: Path) -> int:
    """Write each result as it comes, so that a crash leaves those before it."""
    with (folder / os.environ["RANK"]).open("w", buffering=1) as results:
        for name, check in all_checks().items():
            try:
                passed, detail = True, check() or ""
            except Exception as error:
                passed, detail = False, str(error) if isinstance(error, AssertionError) else summarize(error)
            print(json.dumps([name, passed, detail]), file=results)
            if not passed and name not in INDEPENDENT:
                return 1  # the ranks may no longer be in step
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    sys.exit(_run_rank(Path(sys.argv[1])))
