"""Strict fakes of vendors' device modules, with the simulated device in the place of the card.

A fake has the names and parameters of the real module and no others, so a call that the vendor lacks
fails. Each changes its process for good: install them in `fresh_ranks` only.
"""

import contextlib
import inspect
import os
import types
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from rankwise.testing._sim import SimAccelerator
from rankwise.testing._sim.install import obstacle

needs_sim = pytest.mark.skipif(bool(obstacle()), reason=obstacle())
GIB = 1 << 30


def _accepts(real, *args, **kwargs):
    with contextlib.suppress(ValueError):  # written in C++, with no signature to read
        inspect.signature(real).bind(*args, **kwargs)


def _strict_class(real, model):
    """`model`, with only the methods and the parameters that `real` has."""

    class Strict(model):
        def __new__(cls, *args, **kwargs):
            _accepts(real, *args, **kwargs)
            return object.__new__(cls) if model.__new__ is object.__new__ else model.__new__(cls)

    def checked(name):
        def method(self, *args, **kwargs):
            _accepts(getattr(real, name), self, *args, **kwargs)
            return getattr(model, name)(self, *args, **kwargs)

        return method

    for name, _ in inspect.getmembers(model, inspect.isfunction):
        if not name.startswith("_"):
            setattr(Strict, name, checked(name))
    return Strict


class FakeModule(types.ModuleType):
    """What `model` does, behind the interface of the module `real`."""

    def __init__(self, real, model):
        super().__init__(real.__name__)
        self._real, self._model = real, model

    def __getattr__(self, name):
        real = getattr(self._real, name)
        if name.startswith("_") and not hasattr(self._model, name):
            return real
        if not hasattr(self._model, name):
            return mock.Mock(side_effect=AssertionError(f"{self.__name__}.{name} is not modelled"))
        modelled = getattr(self._model, name)
        if inspect.ismodule(real):
            return FakeModule(real, modelled)
        if inspect.isclass(modelled):
            value = _strict_class(real, modelled)
        elif callable(modelled):
            value = mock.create_autospec(real, side_effect=modelled)
        else:
            return modelled
        setattr(self, name, value)
        return value


class _Disguise(TorchFunctionMode):
    """Sends to the simulated device whatever is meant for the vendor's."""

    def __init__(self, vendor):
        super().__init__()
        self.vendor = vendor

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def redirect(value):
            named = isinstance(value, str | torch.device) and str(value).partition(":")[0] == self.vendor
            return "sim:0" if named else value

        return function(
            *map(redirect, args), **{key: redirect(value) for key, value in (kwargs or {}).items()}
        )


class _Recording(TorchDispatchMode):
    """Keeps operations that write in place, without running them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function._schema.is_mutable:
            return function(*args, **(kwargs or {}))
        self.calls.append((function, args, kwargs or {}))
        return args[0]


class Graph:
    def __init__(self):
        self.recording = _Recording()

    def replay(self):
        for function, args, kwargs in self.recording.calls:
            function(*args, **kwargs)


class Card:
    """What the vendors' modules have in common. Whatever is not here is the simulated device's."""

    def __init__(self, vendor, count):
        self._sim = SimAccelerator()._module
        self.count, self.index, self.started, self.capturing = count, 0, False, False
        true_device, autocast = torch.Tensor.device.__get__, torch.autocast

        def device(tensor):
            found = true_device(tensor)
            return torch.device(vendor, self.index) if found.type == "sim" else found

        torch.Tensor.device = property(device)
        torch.autocast = lambda kind, **options: autocast("sim" if kind == vendor else kind, **options)
        _Disguise(vendor).__enter__()

    def __getattr__(self, name):
        return getattr(self._sim, name)

    def init(self):
        self.started = True

    def is_initialized(self):
        return self.started

    def is_available(self):
        return self.device_count() > 0

    def device_count(self):
        return self.count

    def _check(self, device):
        self.init()
        if isinstance(device, int) and not 0 <= device < self.device_count():
            raise RuntimeError("invalid device ordinal")

    def set_device(self, device):
        self._check(device)
        self.index = device

    def current_device(self):
        self.init()
        return self.index

    @contextlib.contextmanager
    def device(self, device):
        before = self.index
        self.set_device(device)
        yield
        self.index = before

    def synchronize(self, device=None):
        self._check(device)
        self._sim.synchronize()

    @property
    def default_generators(self):
        return self._sim.default_generators * self.count if self.started else ()

    def _lazy_call(self, callback, **options):
        assert self.started, "the fake keeps no queue"
        callback()

    def is_bf16_supported(self, including_emulation=True):
        return True

    def memory_reserved(self, device=None):
        return self._sim.memory_allocated() + (2 << 20)

    def max_memory_reserved(self, device=None):
        return self._sim.max_memory_allocated() + (2 << 20)

    def memory_stats(self, device=None):
        return {"allocated_bytes.all.current": self._sim.memory_allocated(), "num_ooms": 0}

    def memory_stats_as_nested_dict(self, device=None):
        return {"num_device_free": 3, "num_alloc_retries": 1}

    def mem_get_info(self, device=None):
        return 15 * GIB - self.memory_reserved(), 16 * GIB

    def empty_cache(self):
        pass

    def is_current_stream_capturing(self):
        return self.capturing

    @contextlib.contextmanager
    def graph(self, graph, pool=None, stream=None):
        self.capturing = True
        try:
            with graph.recording:
                yield
        finally:
            self.capturing = False


class _Nvidia(Card):
    CUDAGraph = Graph

    def __init__(self, count):
        super().__init__("cuda", count)
        self.ranges = []
        self.nvtx = types.SimpleNamespace(range_push=self.ranges.append, range_pop=self.ranges.pop)

    def is_available(self):
        self.init()  # which is what spoils fork
        return super().is_available()

    def device_count(self):
        listed = torch.cuda._parse_visible_devices()  # torch's own reading of the variables
        if listed and str(listed[0]).startswith("MIG-"):
            self.init()  # NVML cannot count these
            return 1
        return min(len(listed), self.count)

    def get_device_properties(self, device=None):
        self._check(device)
        address = {"pci_domain_id": 0, "pci_bus_id": 0xC0 + (device or 0), "pci_device_id": 0}
        return types.SimpleNamespace(total_memory=16 * GIB, uuid=f"5e1f-{device}", **address)

    def get_device_capability(self, device=None):
        return 8, 0


class _Intel(Card):
    XPUGraph = Graph

    def __init__(self, count, fp64):
        super().__init__("xpu", count)
        self.fp64 = fp64

    def device_count(self):
        mask = os.environ.get("ZE_AFFINITY_MASK")
        return self.count if mask is None else min(self.count, len(mask.split(",")))

    def get_device_properties(self, device=None):
        self._check(device)
        return types.SimpleNamespace(total_memory=16 * GIB, has_fp16=True, has_fp64=self.fp64)

    def utilization(self, device=None):
        return 70.0

    def clock_rate(self, device=None):
        return 1600.0

    def temperature(self, device=None):
        raise RuntimeError("GPU temperature querying is not available. Try running with elevated privileges.")


class _Apple(Card):
    def __init__(self):
        super().__init__("mps", 1)
        self.current_allocated_memory = self._sim.memory_allocated
        self.driver_allocated_memory = self.memory_reserved

    def recommended_max_memory(self):
        return 16 * GIB

    def _get_default_mps_generator(self):
        return torch.default_generator


def cuda(count=2, *, rocm=False):
    card = _Nvidia(count)
    torch.version.cuda, torch.version.hip = (None, "6.4") if rocm else ("12.8", None)
    torch.cuda = FakeModule(torch.cuda, card)
    return card


def xpu(count=2, *, fp64=True, xccl=True):
    card = _Intel(count, fp64)
    torch.version.xpu = "20250101"
    torch.distributed.is_xccl_available = lambda: xccl
    torch.xpu = FakeModule(torch.xpu, card)
    return card


def mps():
    card = _Apple()
    torch.mps = FakeModule(torch.mps, card)
    return card
