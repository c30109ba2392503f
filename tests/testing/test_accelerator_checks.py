"""The suite must fail an accelerator that breaks a promise."""

import contextlib
import inspect
import re

import pytest
import torch

from rankwise.accelerator import Accelerator, AcceleratorError, DeviceReport
from rankwise.accelerator._common.cpu_module import Event
from rankwise.accelerator._devices.cpu import CpuAccelerator
from rankwise.accelerator._devices.other import OtherAccelerator
from rankwise.testing import _accelerator_checks, check_accelerator


class InSeconds(Event):
    def elapsed_time(self, end_event):
        return super().elapsed_time(end_event) / 1e3


FAULTS = [
    ("names", "device_name", lambda self, index=None: "gpu"),
    ("devices", "on_accelerator", lambda self, tensor: True),
    ("devices", "lazy_call", lambda self, callback: None),
    ("random numbers", "manual_seed", lambda self, seed: None),
    ("random numbers", "set_rng_state", lambda self, state, index=None: None),
    ("streams", "stream", lambda self, stream: contextlib.nullcontext()),
    ("events", "Event", InSeconds),
    ("events", "Event", None),
    ("memory", "memory_allocated", lambda self, index=None: 0),
    ("memory", "total_memory", lambda self, index=None: 16),
    ("device report", "device_report", lambda self, index=None: {}),
    ("device report", "device_report", lambda self, index=None: DeviceReport(utilization=95)),
    ("device report", "device_report", lambda self, index=None: DeviceReport(throttled="heat")),
    ("pinned memory", "is_pinned", lambda self, tensor: False),
    ("types", "HalfTensor", torch.FloatTensor),
    ("autocast", "autocast", lambda self, dtype=None: contextlib.nullcontext()),
    ("graphs", "is_graph_capture_supported", lambda self: True),
    ("graphs", "create_graph", lambda self: None),
    ("compiling", "set_compile_backend", lambda self, backend: None),
    ("profiler ranges", "range_push", lambda self: None),
    ("launching", "visible_devices_envs", lambda self: "CUDA_VISIBLE_DEVICES"),
]


@pytest.mark.parametrize(("topic", "member", "fault"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_a_broken_promise_is_named(monkeypatch, topic, member, fault):
    monkeypatch.setattr(_accelerator_checks, "CHECKS", {topic: _accelerator_checks.CHECKS[topic]})
    broken = type("Broken", (CpuAccelerator,), {member: fault})()
    with (
        torch.random.fork_rng([]),
        pytest.raises(AssertionError, match=f"^Broken fails the check of {topic}: "),
    ):
        check_accelerator(broken)


def test_the_suite_uses_every_public_member():
    words = set(re.findall(r"\w+", inspect.getsource(_accelerator_checks)))
    assert {member for member in dir(Accelerator) if not member.startswith("_")} <= words


def test_an_absent_device_or_a_class_is_not_a_pass():
    with pytest.raises(AcceleratorError, match="no device module"):
        check_accelerator(OtherAccelerator("npu"))
    with pytest.raises(TypeError, match="instance"):
        check_accelerator(CpuAccelerator)
