"""Growth of memory and the causes of its running out, on made-up readings."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from rankwise.logging._analysis.hangs.root_causes import problems_of
from rankwise.logging._analysis.memory.growth import trends_of
from rankwise.logging._analysis.memory.usage import memory_findings, memory_of
from rankwise.logging._model.job import Job
from rankwise.logging._model.memory import Reading
from rankwise.logging._recording.memory_history import MAX_READINGS, MemoryHistory
from support.failures import GB, MB, SECOND, ended, history, memory

STEPS = range(0, 1000, 10)
SHAPES = {  # and the growth in each step at the end
    "steady": (lambda step: 2 * MB * step, 2 * MB),
    "begins late": (lambda step: 4 * MB * max(step - 700, 0), 4 * MB),
    "in each epoch": (lambda step: 200 * MB * (step // 100), 2 * MB),
    "after a cache has filled": (lambda step: 50 * MB * min(step, 100) + 2 * MB * step, 2 * MB),
    "level": (lambda step: 0, 0),
    "a cache that fills early": (lambda step: 5 * MB * min(step, 200), 0),
    "a cache that fills late": (lambda step: 5 * MB * min(step, 800), 0),
    "a cache that fills ever more slowly": (lambda step: 2 * GB * (1 - math.exp(-step / 150)), 0),
    "one jump": (lambda step: GB * (step > 500), 0),
    "a jump at the end": (lambda step: GB * (step > 950), 0),
    "freed in each epoch": (lambda step: 5 * MB * (step % 250), 0),
}


def findings(*logs):
    return list(memory_findings(Job.of(logs), list(map(trends_of, logs))))


def figures_of(logs):
    return memory_of(logs, list(map(trends_of, logs)))


@pytest.mark.parametrize("name", SHAPES)
def test_only_memory_that_still_grows_is_a_finding_whatever_the_noise(name):
    shape, rate = SHAPES[name]
    for seed in range(20):
        dice = random.Random(seed)
        noisy = {
            step: shape(step) + seed * MB * dice.random() + GB * (dice.random() < 0.02) for step in STEPS
        }
        log = ended(0, memory=memory(STEPS, size=noisy.get))
        found = [own.evidence["bytes_per_step"] for own in findings(log)]
        assert found == ([pytest.approx(rate, rel=0.15)] if rate else []), seed


@pytest.mark.parametrize(("place", "column"), [("host", "own"), ("workers", "workers"), ("device", "device")])
def test_a_finding_has_the_place_the_ranks_and_the_time_until_the_limit(place, column):
    grows = memory(STEPS, column, lambda step: 8 * MB * step, device_total=80 * GB)
    logs = [ended(rank, 3, memory=grows if rank else memory(STEPS), status="running") for rank in range(3)]
    [finding] = findings(*logs)
    assert (finding.cause, finding.reason, finding.ranks) == ("memory", "memory_growth", (1, 2))
    # Two ranks share the host's 32 GB, and each has its own device.
    left = 80 * GB - 990 * 8 * MB if place == "device" else 32 * GB / 2
    assert finding.evidence["place"] == place
    assert finding.evidence["limit_in_s"] == pytest.approx(left / (80 * MB))
    assert "8.0 MB a step" in finding.message
    figures = figures_of(logs)
    rates = figures.host_growth_bytes_per_step, figures.device_growth_bytes_per_step
    assert rates == ((0, 8 * MB) if place == "device" else (8 * MB, 0))


@pytest.mark.parametrize("accelerator", ["cpu", "cuda"])
def test_only_a_job_on_the_cpu_is_told_of_the_cache_of_kernels(accelerator):
    log = ended(0, memory=memory(STEPS, size=lambda step: 8 * MB * step))
    [finding] = findings(replace(log, identity=replace(log.identity, accelerator=accelerator)))
    assert ("ONEDNN_PRIMITIVE_CACHE_CAPACITY=0" in finding.advice) == (accelerator == "cpu")


def test_what_was_not_read_is_unknown():
    assert figures_of([ended(0)]) is None
    assert list(vars(figures_of([ended(0, memory=memory([2, 4, 8]))])).values()) == [
        GB,
        None,
        None,
        None,
        None,
    ]


def test_a_long_run_keeps_few_readings_and_still_shows_a_leak_of_its_last_hours():
    kept, days = MemoryHistory(), 10 * 86_400
    for second in range(0, days, 300):
        size = GB + MB * max(second - days + 6 * 3600, 0) // 10
        kept.fresh.append(Reading(second * SECOND, second, 1, size, size))
        kept.gather()
    log = kept.log(0)
    assert len(log.readings) == MAX_READINGS
    assert np.diff(log.readings["step"]).max() < days / 20
    [finding] = findings(ended(0, memory=log))
    assert finding.evidence["bytes_per_step"] == pytest.approx(MB / 10, rel=0.2)


def problem(*logs):
    [found] = problems_of(Job.of(logs), [], 10)
    return found


@pytest.mark.parametrize(
    ("own", "peers", "signal", "reason"),
    [
        ({}, {}, "", "killed"),
        ({"host_free": 50 * MB}, {}, "", "out_of_memory"),
        ({"host_free": 50 * MB}, {}, "SIGSEGV", "killed"),
        ({}, {"oom_killed_at": 101 * SECOND}, "", "out_of_memory"),
        ({}, {"oom_killed_at": 20 * SECOND}, "", "killed"),
        ({}, {"oom_killed_at": 101 * SECOND, "oom_counter": "another group's"}, "", "killed"),
    ],
)
def test_a_kill_is_for_lack_of_memory_only_if_a_counter_or_the_limit_shows_it(own, peers, signal, reason):
    grown = memory(STEPS, size=lambda step: MB * step, **own)
    victim = ended(1, 2, status="died", steps=990, memory=grown, signal=signal)
    found = problem(ended(0, 2, status="died", signal="SIGTERM", memory=memory(STEPS, **peers)), victim)
    assert (found.ranks, found.reason) == ((1,), reason)
    assert ("2.0 GB of the host's memory, after growing by 1.0 MB a step" in found.message) == (not signal)


def full(allocated, unused, processes):
    return (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity "
        f"of 80.00 GiB of which 512.00 MiB is free. {processes}Of the allocated memory {allocated} GiB is "
        f"allocated by PyTorch, and {unused:.2f} GiB is reserved by PyTorch but unallocated. If reserved but"
    )


def with_a_long_batch():
    profile = history(100, most_elements="[8, 4096]")
    rows = profile.history
    rows["batches"], rows["elements"], rows["steps"][-1] = 1, [8 * 1024] * 99 + [8 * 4096], 0
    return profile


OWN = "Including non-PyTorch memory, this process has {} GiB memory in use. "
ALONE = full(78, 0.5, OWN.format(79.5))
CAUSES = {
    "grew from step to step, by 80.0 MB a step": (
        ALONE,
        {"memory": memory(STEPS, "device", lambda step: 80 * MB * step)},
    ),
    "grew from step to step, by 8.0 GB a step": (
        ALONE,
        {"memory": memory([2, 4, 8], "device", lambda step: 8 * GB * step), "steps": 9},
    ),
    "fragmented: 20.0 GB": (full(58.5, 20, OWN.format(79.5)), {}),
    "another process holds 30.0 GB": (full(48, 0.5, OWN.format(49.5)), {}),
    "another process holds 50.0 GB": (
        full(28, 0.5, "Process 7 has 50.00 GiB memory in use. Process 9 has 29.50 GiB memory in use. "),
        {},
    ),
    "31.0 GB is held outside torch's allocator": (full(48, 0.5, ""), {}),
    "4.0 times the usual size, with a tensor of shape [8, 4096]": (ALONE, {"profile": with_a_long_batch()}),
    "one batch do not fit": (ALONE, {"steps": 0}),
    "earlier steps needed at most 40.0 GB": (ALONE, {}),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_a_full_device_gets_its_one_cause_its_phase_and_its_line(cause):
    error, fields = CAUSES[cause]
    stack = "train.py:9 in main: loss.backward()", "/site-packages/torch/autograd/graph.py:8 in run"
    fields = {"memory": memory(STEPS, "device", lambda _: 40 * GB), "steps": 990} | fields
    found = problem(ended(0, error=error, stack=stack, **fields))
    assert found.reason == "out_of_memory"
    assert [own for own in CAUSES if own.lower() in found.message.lower()] == [cause]
    assert "CUDA out of memory at train.py:9 in main" in found.message
    assert "in the backward pass" in found.message


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        ("MemoryError", "out_of_memory"),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory: you tried to", "out_of_memory"),
        ("torch.AcceleratorError: CUDA error: out of memory", "out_of_memory"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`", "out_of_memory"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", "device_error"),
        ("torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered", "device_error"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "exception"),
        ("ValueError: the replay buffer is out of memory slots", "exception"),
    ],
)
def test_an_exceptions_text_gives_the_reason(error, reason):
    assert problem(ended(0, error=error, memory=memory(STEPS))).reason == reason
