"""A strict fake of habana-torch-plugin: its names and parameters, and the quirks of its source."""

import importlib.machinery
import inspect
import json
import os
import sys
import time
import types
from pathlib import Path

import torch
import torch.distributed as dist

from support import vendor_backends
from support.gaudi_queues import Queues
from support.vendors import GIB, Card, FakeModule, Graph

SURFACE = json.loads((Path(__file__).parent / "gaudi_surface.json").read_text())
PACKAGE = "habana_frameworks.torch"


def _function(parameters):
    def parameter(name):
        if name.startswith("**"):
            return inspect.Parameter(name[2:], inspect.Parameter.VAR_KEYWORD)
        default = None if name.endswith("?") else inspect.Parameter.empty
        return inspect.Parameter(name.rstrip("?"), inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)

    def function(*args, **kwargs):
        raise AssertionError("only its signature is real")

    function.__signature__ = inspect.Signature([parameter(name) for name in parameters.split()])
    return function


def _module(name, surface):
    module = types.ModuleType(name)
    for member, listed in surface.items():
        if isinstance(listed, str):
            setattr(module, member, _function(listed))
        else:
            methods = {method: _function(f"self {parameters}") for method, parameters in listed.items()}
            setattr(module, member, type(member, (), methods))
    return module


class Gaudi(Card):
    HPUGraph = Graph

    def __init__(self, count, lazy, generation):
        super().__init__("hpu", count)
        self.lazy, self.generation = lazy, generation
        self.module_id, self.marked_steps = None, 0
        """The card that was taken at first use: its id, or "any"."""
        self.random = types.SimpleNamespace(default_generators=[torch.default_generator])
        self.queues = queues = Queues(lazy)
        self.Event, self.Stream, self.stream = queues.Event, queues.Stream, queues.stream
        self.set_stream = queues.set_stream
        queues.install()
        self.metrics = {
            "graph_compilation": {"TotalNumber": 0, "TotalTime": 0, "AvgTime": 0},  # in microseconds
            "cpu_fallback": {"TotalNumber": 0, "FallbackOps": {}},
            "memory_defragmentation": {"TotalNumber": 0, "TotalSuccessful": 0, "AvgTime": 0, "MaxTime": 0},
        }

    def compile_graph(self, seconds):
        """The host stands still meanwhile."""
        self.queues.synchronize()
        time.sleep(seconds)
        self.metrics["graph_compilation"]["TotalNumber"] += 1
        self.metrics["graph_compilation"]["TotalTime"] += int(seconds * 1e6)

    def fall_back(self, operator):
        metric = self.metrics["cpu_fallback"]
        metric["TotalNumber"] += 1
        metric["FallbackOps"][operator] = metric["FallbackOps"].get(operator, 0) + 1

    def metric_global(self, name):
        return types.SimpleNamespace(stats=lambda: list(self.metrics[name].items()))

    def current_stream(self, device=None):
        return self.queues.current

    def default_stream(self, device=None):
        return self.queues.default

    def synchronize(self):
        self.init()
        self.queues.synchronize()

    def init(self):
        if not self.started:
            self.started, self.module_id = True, os.environ.get("HLS_MODULE_ID", "any")

    def set_device(self, device):
        """It only writes the variable, and a value that is there already wins."""
        modules = os.environ.get("HABANA_VISIBLE_MODULES", "0,1,2,3,4,5,6,7").split(",")
        if "HLS_MODULE_ID" in os.environ:
            assert os.environ["HLS_MODULE_ID"] in modules[: self.count], "another module was set before"
        elif "HABANA_VISIBLE_MODULES" not in os.environ and self.count < 8:
            assert device == 0, "without HABANA_VISIBLE_MODULES, only device 0 is accepted"
        else:
            os.environ["HLS_MODULE_ID"] = modules[device]

    def device(self, device):
        raise AssertionError("it takes module ids, where others take indices")

    def get_device_name(self, device=None):
        self.init()
        return self.generation

    def get_device_properties(self, device=None):
        return "(sramBaseAddress=1153202979533225984, ...)"

    def memory_stats(self, device=None):
        self.init()
        assert not device, "a process has device 0 alone"
        figures = {"Limit": 90 * GIB, "InUse": self._sim.memory_allocated()}
        figures["MaxInUse"] = self._sim.max_memory_allocated()
        return dict.fromkeys(SURFACE["memory_stats_keys"], 0) | figures

    def memory_allocated(self, device=None):
        return self.memory_stats(device)["InUse"]

    def memory_reserved(self, device=None):
        return self.memory_stats(device)["Limit"]

    max_memory_reserved = memory_reserved

    def mem_get_info(self, device=None):
        return self.memory_reserved(device) - self.memory_allocated(), self.memory_reserved()

    def get_rng_state(self, device="hpu"):
        assert device in ("hpu", 0), "only device 0 has a generator"
        return super().__getattr__("get_rng_state")()

    def mark_step(self, device_str="", sync=False):
        self.marked_steps += self.lazy
        self.queues.flush()


def _plant_variables():
    environ = os.environ
    copies = {
        name: f"OMPI_COMM_WORLD_{name.removeprefix('WORLD_')}"
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")
    }
    environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", HABANA_PROFILE="profile_api_light")
    if not all(name in environ for name in copies):
        if all(source in environ for source in copies.values()):
            environ.update({name: environ[source] for name, source in copies.items()})
        environ.setdefault("MASTER_ADDR", "localhost")
        environ.setdefault("MASTER_PORT", "12345")
    environ.setdefault("WORLD_SIZE", "1")
    if "HLS_MODULE_ID" not in environ and "LOCAL_RANK" in environ and environ["WORLD_SIZE"] != "1":
        local_rank = int(environ["LOCAL_RANK"])
        modules = (
            environ["HABANA_VISIBLE_MODULES"].split(",") if "HABANA_VISIBLE_MODULES" in environ else None
        )
        assert modules is None or local_rank < len(modules), "too few devices"
        environ["HLS_MODULE_ID"] = modules[local_rank] if modules else str(local_rank)


def _narrow_torch():
    start, split = dist.init_process_group, dist.new_group

    def init_process_group(
        backend,
        init_method=None,
        timeout=None,
        world_size=-1,
        rank=-1,
        store=None,
        group_name="",
        pg_options=None,
    ):
        return start(backend, init_method, timeout, world_size, rank, store, group_name, pg_options)

    def new_group(ranks=None, timeout=None, backend=None, pg_options=None):
        return split(ranks, timeout, backend, pg_options)

    dist.init_process_group, dist.new_group = init_process_group, new_group


class _Package:
    """Makes the package importable. Nothing happens until something imports it."""

    def __init__(self, card, failure):
        self.card, self.failure = card, failure

    def find_spec(self, name, path=None, target=None):
        if name in ("habana_frameworks", PACKAGE):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, package):
        if package.__name__ != PACKAGE:
            return
        if self.failure:
            raise self.failure
        from rankwise.testing._sim.backend import make_backend

        _plant_variables()
        _narrow_torch()
        torch._dynamo.register_backend(lambda graph, inputs: graph.forward, name="hpu_backend")
        hpu = _module(f"{PACKAGE}.hpu", SURFACE["hpu"] | (SURFACE["graphs"] if self.card.lazy else {}))
        hpu.random = _module(f"{PACKAGE}.hpu.random", {})
        hpu.random.default_generators = []
        package.core = FakeModule(_module(f"{PACKAGE}.core", SURFACE["core"]), self.card)
        package.hpu = torch.hpu = FakeModule(hpu, self.card)
        sys.modules.update({module.__name__: module for module in (package.core, package.hpu)})
        sys.modules[f"{PACKAGE}.hpu.metrics"] = types.SimpleNamespace(metric_global=self.card.metric_global)
        dist.Backend.register_backend("hccl", make_backend, devices=["sim"])
        if os.environ.get("PT_HPU_GPU_MIGRATION") == "1":
            torch.cuda.is_available, torch.cuda.device_count = torch.hpu.is_available, torch.hpu.device_count
        self.library = vendor_backends.route(self.card.queues.hccl)


def install(count=8, *, lazy=False, generation="GAUDI2", failure=None):
    os.environ["PT_HPU_LAZY_MODE"] = str(int(lazy))
    card = Gaudi(count, lazy, generation)
    sys.meta_path.insert(0, _Package(card, failure))
    return card
