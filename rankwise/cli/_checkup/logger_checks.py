"""Checks of the logger on the device: its times, its verdict, its cost, and forking beside it.

A busy host can spoil one attempt, so each check makes several. All ranks reach the same conclusion.
"""

import functools
import gc
import math
import multiprocessing
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

import rankwise.comm as dist
from rankwise.accelerator import get_accelerator
from rankwise.testing._accelerator_checks import expect

_ATTEMPTS = 3
_MAX_SLOWDOWN = 1.2
_MAX_ROUNDS = 10


def from_all(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _seconds(work: Callable[[], object]) -> float:
    """How long the device takes over it."""
    accelerator = get_accelerator()
    accelerator.synchronize()
    began = time.perf_counter()
    result = work()
    accelerator.mark_step()
    accelerator.synchronize()
    del result  # only now: a lazy device computes nothing that nobody holds
    return time.perf_counter() - began


@functools.cache
def _matrix() -> tuple[torch.Tensor, float]:
    """A matrix whose product with itself keeps the device busy for a while, and the seconds that takes."""
    for size in (128 << doublings for doublings in range(7)):
        matrix = torch.full((size, size), 1 / size, device=get_accelerator().current_device_name())
        square = functools.partial(torch.mm, matrix, matrix)
        if (seconds := min(from_all(min(_seconds(square) for _ in range(3))))) >= 0.001:
            break
    return matrix, seconds


def compute(seconds: float) -> torch.Tensor:
    """Queue about that much computing, and return one element of its result, ready to be communicated."""
    matrix, each = _matrix()
    product = matrix
    for _ in range(min(math.ceil(seconds / each), 1000)):
        product = product @ matrix
    return product[0, :1].to(get_accelerator().communication_device_name(), copy=True)


def _new_group() -> Any:
    """Logging is on, and the group is connected. Where a sample is timed, its next calls are in it."""
    dist.configure(enabled=True)
    group = dist.new_group()
    _seconds(lambda: dist.all_reduce(compute(0), group=group))
    dist.reset_log()
    return group


def _queued_call() -> str:
    for _ in range(_ATTEMPTS):
        group = _new_group()
        total_ms = 1e3 * _seconds(lambda: dist.all_reduce(compute(0.2), group=group))  # noqa: B023
        rows = dist.log_summary(return_dict=True, print_log=False)["summary"]["all_reduce"].values()
        own = next((row["avg_latency_ms"] for row in rows if not row["untimed"]), math.inf)
        latency_ms, total_ms = min(from_all((own, total_ms)))  # the last rank to arrive waited for nobody
        if latency_ms < total_ms / 2:
            return f"{latency_ms:.2f} ms, of {total_ms:.0f} ms with the computing"
    found = "no time" if latency_ms == math.inf else f"{latency_ms:.0f} ms of {total_ms:.0f} ms in all"
    raise AssertionError(f"a call must be timed without the computing queued before it, but it got {found}")


def _slow_rank() -> str:
    slow = dist.get_world_size() - 1
    if not slow:
        return "there is only one rank, so none was planted"
    for _ in range(_ATTEMPTS):
        group = _new_group()
        for _ in range(24):
            dist.all_reduce(compute(0.03 if dist.get_rank() == slow else 0.003), group=group)
            dist.step()
        get_accelerator().synchronize()
        summary = dist.log_summary(show_straggler=True, return_dict=True, print_log=False)
        verdict = from_all(summary["stragglers"])[0]
        if verdict["ranks"] == [slow]:
            return f"rank {slow} was given more work, and was named"
    raise AssertionError(f"rank {slow} was given more work, but the verdict is: {verdict['message']}")


def _cost() -> str:
    group, steps = _new_group(), 8

    def train() -> None:
        for _ in range(steps):
            for work in [dist.all_reduce(compute(0.005), group=group, async_op=True) for _ in range(4)]:
                work.wait()

    def step_ms(enabled: bool) -> float:
        dist.configure(enabled=enabled)
        return float(max(from_all(_seconds(train)))) / steps * 1e3

    step_ms(enabled=True)  # warmup
    for _ in range(_MAX_ROUNDS):
        without, logged = step_ms(enabled=False), step_ms(enabled=True)
        found = f"a step takes {logged:.1f} ms with logging, and {without:.1f} ms without"
        if logged <= without * _MAX_SLOWDOWN:
            return found
    raise AssertionError(f"logging must cost little, but {found}")


def _collect_garbage(worker: int) -> None:
    gc.collect()  # a forked child that destroys one of its parent's events can abort


def _forked_worker() -> str:
    if "fork" not in multiprocessing.get_all_start_methods():
        return "this system has no fork"
    work = dist.all_reduce(compute(0.01), group=_new_group(), async_op=True)
    samples: Any = range(4)
    options: Any = {"multiprocessing_context": "fork", "worker_init_fn": _collect_garbage, "timeout": 60}
    try:
        loaded: object = [int(sample) for sample in DataLoader(samples, num_workers=1, **options)]
    except RuntimeError as error:
        loaded = str(error).partition("\n")[0]
    work.wait()
    wrong = [found for found in from_all(loaded) if found != list(samples)]
    expect(not wrong, f"a loader's worker, forked while a call is under way, gave {wrong[:1]}")
    return ""


LOGGER_CHECKS: dict[str, Callable[[], str]] = {
    "queued call": _queued_call,
    "slow rank": _slow_rank,
    "cost of logging": _cost,
    "forked worker": _forked_worker,
}
