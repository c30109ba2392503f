"""Plants an idle device and a sync in a small training loop, and checks that the logger names each."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch

import rankwise.comm as dist
from rankwise.accelerator import get_accelerator
from rankwise.cli._checkup.logger_checks import compute, from_all

_ATTEMPTS, _LEAST_STEPS, _SECONDS = 3, 12, 1.5
_SYNCS, _PAUSE_SECONDS = 500, 0.04


def _pause(_values: torch.Tensor) -> None:
    time.sleep(_PAUSE_SECONDS)


def _read_each(values: torch.Tensor) -> None:
    for _ in range(_SYNCS):
        values.sum().item()


def _summary_with(fault: Callable[[torch.Tensor], None], steps: int) -> dict[str, Any]:
    accelerator = get_accelerator()
    weight = torch.ones(4, device=accelerator.current_device_name(), requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)
    dist.configure(enabled=True)
    dist.reset_log()
    for _ in range(steps):
        (weight * compute(0.002).to(weight.device)).sum().backward()
        fault(weight.detach())
        optimizer.step()
        accelerator.mark_step()
        dist.step()
    accelerator.synchronize()
    summary: dict[str, Any] = from_all(
        dist.log_summary(show_straggler=True, return_dict=True, print_log=False)
    )[0]
    return summary


def _planted(what: str, fault: Callable[[torch.Tensor], None], is_found: Callable[[Any], bool]) -> str:
    accelerator = get_accelerator()
    if accelerator.use_host_timers() or not accelerator._tells_idle:
        return "this device has no queue that could be watched, so none was planted"
    values = torch.ones(4, device=accelerator.current_device_name())
    fault(values)  # loads its kernels
    began = time.perf_counter()
    fault(values)
    steps = max(math.ceil(_SECONDS / max(from_all(time.perf_counter() - began))), _LEAST_STEPS)
    for _ in range(_ATTEMPTS):
        summary = _summary_with(fault, steps)
        if found := next(filter(is_found, summary["findings"] or ()), None):
            return f"{what} was planted, and found to cost {found['lost_share']:.0%}"
    said = " ".join(own["message"] for own in summary["findings"] or ()) or "there is no finding"
    raise AssertionError(f"{what} was planted, but {said}")


def _idle_device() -> str:
    return _planted("a pause", _pause, lambda found: found["cause"] in ("idle", "code"))


def _sync() -> str:
    return _planted("a loop of item()", _read_each, lambda found: found["reason"] == "host_sync")


DEVICE_CHECKS: dict[str, Callable[[], str]] = {"idle device": _idle_device, "sync": _sync}
