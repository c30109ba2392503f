"""Intel Gaudi, through habana-torch-plugin. A process has one card, which torch calls plain `hpu`."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from rankwise.accelerator._common.backends import HCCL
from rankwise.accelerator._common.errors import AcceleratorError
from rankwise.accelerator._common.readings import Figures, available
from rankwise.accelerator._devices import hlml
from rankwise.accelerator._devices import hpu_bridge as bridge
from rankwise.accelerator._interface.accelerator import Accelerator

if TYPE_CHECKING:
    import torch


class HpuAccelerator(Accelerator):
    name = "hpu"
    _remedy = (
        "Use Intel's Gaudi container or installer (https://docs.habana.ai), which brings the driver and the "
        "habana-torch-plugin that matches torch"
    )
    _compile_backend = "hpu_backend"
    _handles_track_calls = False  # its futures are complete from the start
    _tells_idle = False  # querying a stream joins the pipeline
    _limits = HCCL

    def communication_backend_name(self) -> str:
        return "hccl"

    def _load(self) -> Any:
        return bridge.load()

    def _deserves_notice(self) -> bool:
        return self._loaded[1] not in ("", bridge.NOT_INSTALLED)

    def _is_installed(self) -> bool:
        return self._loaded[0] is not None

    def _count(self, module: Any) -> int:
        on_host = super()._count(module)  # this ignores the list of visible modules
        return min(on_host, len(bridge.inherited()) or on_host)

    def _modules(self) -> list[str]:
        return bridge.inherited() or [str(index) for index in range(self.device_count())]

    def bind_device(self, local_rank: int, local_size: int | None) -> None:
        self._require()
        alone = not (local_rank or (local_size or 1) > 1 or bridge.chosen() or bridge.inherited())
        if not alone and not bridge.given_by_user(local_rank):  # a lone process takes any free card
            super().bind_device(local_rank, local_size)

    def set_device(self, device_index: int) -> None:
        initialized, modules = self._module.is_initialized(), self._modules()
        if not 0 <= device_index < len(modules):
            raise AcceleratorError(
                f"There is no hpu device {device_index}: the modules are {','.join(modules)}."
            )
        if not initialized:
            os.environ[bridge.CARD] = modules[device_index]
            self._module.set_device(device_index)
        elif device_index != self.current_device():
            raise AcceleratorError(
                f"This process already holds a Gaudi card, and cannot take module {modules[device_index]}. "
                "Call init_distributed() or set_device() before anything else uses the device."
            )

    def current_device(self) -> int:
        self._require()  # torch.hpu.current_device() would take a card, and always answers 0
        modules = self._modules()
        return modules.index(bridge.chosen()) if bridge.chosen() in modules else 0

    def device_name(self, device_index: int | None = None) -> str:
        return "hpu"

    def _arguments(self, device_index: int | None) -> tuple[int, ...]:
        if device_index not in (None, 0) and device_index != self.current_device():
            raise AcceleratorError(f"A process uses one Gaudi card, and device {device_index} is another's.")
        return ()

    def device(self, device_index: int | None = None) -> AbstractContextManager[Any]:
        self._require()
        self._arguments(device_index)
        return nullcontext()

    def visible_devices_envs(self) -> list[str]:
        return [bridge.VISIBLE]

    def export_envs(self) -> list[str]:
        return ["PT_HPU", "PT_ENABLE", "HCCL", "HCL_"]

    def resolves_data_dependency(self) -> bool:
        return True

    def handles_memory_backpressure(self) -> bool:
        return True

    def default_generator(self, device_index: int) -> torch.Generator:
        self._arguments(device_index)
        generator: torch.Generator = self._module.random.default_generators[0]
        return generator

    def total_memory(self, device_index: int | None = None) -> int:
        return int(self._call("mem_get_info", device_index)[1])  # its device properties are a string

    def is_fp16_supported(self) -> bool:
        return bool(self._module.get_device_name() != "GAUDI")  # the first generation has none

    def is_fp64_supported(self) -> bool:
        self._require()
        return False  # it takes float64 tensors, and computes on them in float32

    def mark_step(self) -> None:
        self._require()
        bridge.core().mark_step()

    def _graph_launcher(self) -> tuple[Any, str] | None:
        return (bridge.core(), "mark_step") if bridge.is_lazy() else None

    def _sensors(self, device_index: int | None) -> Figures:
        return hlml.sensors(bridge.chosen())

    def _counters(self, device_index: int | None) -> Figures:
        return available(
            graph_compiles=lambda: int(bridge.metric("graph_compilation")["TotalNumber"]),
            graph_compile_seconds=lambda: bridge.metric("graph_compilation")["TotalTime"] / 1e6,
            cpu_fallbacks=lambda: dict(bridge.metric("cpu_fallback")["FallbackOps"]),
            allocator_retries=lambda: int(bridge.metric("memory_defragmentation")["TotalNumber"]),
        )

    def _graph_class(self) -> Any:
        return super()._graph_class() if bridge.is_lazy() else None

    def capture_to_graph(
        self, graph: Any, pool: Any = None, stream: Any = None
    ) -> AbstractContextManager[Any]:
        self._require_graphs()  # `pool` is a hint to share memory, and all of Gaudi's is one pool
        context: AbstractContextManager[Any] = self._module.graph(graph, stream=stream)
        return context

    def _allow_background_queries(self, device_index: int | None) -> bool:
        return True

    def _has_queues_apart(self, stream: Any) -> bool:
        """Streams are numbered as they are made, and each gets the set of hardware queues with fewest users.

        The default stream counts as four users of the first set, so each other set takes four streams first.
        """
        if self._module.get_device_name() == "GAUDI":  # all of its streams share the queues for copies
            return False
        other_sets = 1 if "GAUDI3_SINGLE_DIE_CHIP" in os.environ else 2
        return bool(stream.stream_id <= 4 * other_sets)
