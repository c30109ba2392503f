"""The base class. It works through torch's device module, so a subclass states only how it differs."""

from __future__ import annotations

import mmap
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, Any

from rankwise.accelerator._common.errors import AcceleratorError
from rankwise.accelerator._common.readings import Figures
from rankwise.accelerator._interface.device import Device

if TYPE_CHECKING:
    from types import ModuleType

    import torch


_MAX_POOL = 256  # torch's pools have 32 streams
_MEMORY_KEYS = [
    f"{kind}_bytes.all.{when}" for kind in ("allocated", "reserved") for when in ("current", "peak")
]
_LEFT_TO_DEEPSPEED = {
    *("op_builder_dir", "create_op_builder", "get_op_builder", "build_extension"),
    *("prefer_triton_grouped_mm", "supported_subchannel_quantization_formats"),
    *("register_host_memory", "unregister_host_memory", "pin_memory_alignment"),
    *("get_grouped_mm", "get_training_quantization_config"),
    *("class_dict", "supports_nvtx_domain", "communication_backend_version"),
}


def _tensor_type(legacy_name: str) -> property:
    def get(self: Accelerator) -> Callable[..., torch.Tensor]:
        def make(*arguments: Any, device: Any = None, **options: Any) -> torch.Tensor:
            import torch

            legacy = getattr(torch, legacy_name)
            device = self.current_device_name() if device is None else device
            if options.keys() - {"size"}:  # on GPUs, DeepSpeed's take the keywords of torch.tensor()
                return torch.tensor(*arguments, **{"dtype": legacy.dtype, "device": device, **options})
            tensor: torch.Tensor = legacy(*arguments, **options)
            return tensor.to(device)

        return make

    return property(get, doc=f"Like `torch.{legacy_name}`, with the result on the current device.")


class Accelerator(Device):
    """A kind of device. A subclass needs only `name` and `communication_backend_name()`."""

    _compile_backend = "inductor"

    _handles_track_calls = True
    """False if a `Work` cannot tell when its call ends. The logger then times a sample of the calls."""

    _tells_idle = True
    """Whether `Stream.query()` costs little, and says if the device has run out of work."""

    if not TYPE_CHECKING:  # a type checker would take every misspelt name for valid

        def __getattr__(self, name: str) -> Any:
            if name == "_name":  # DeepSpeed's spelling. A subclass may still assign its own.
                return self.name
            if name in _LEFT_TO_DEEPSPEED:
                raise AttributeError(
                    f"rankwise leaves out {name}, which serves DeepSpeed's own internals. Take it from "
                    f"DeepSpeed's accelerator: deepspeed.accelerator.get_accelerator().{name}."
                )
            return object.__getattribute__(self, name)

    # Random numbers

    def random(self) -> ModuleType:
        """`torch.random`."""
        import torch

        return torch.random

    def manual_seed(self, seed: int) -> None:
        """Seed the current device's generator."""
        self._attribute("manual_seed")(seed)

    def manual_seed_all(self, seed: int) -> None:
        """Seed the generator of every device of this type."""
        getattr(self._module, "manual_seed_all", self.manual_seed)(seed)

    def initial_seed(self) -> int:
        """The seed that the current device's generator last got."""
        return int(self._attribute("initial_seed")())

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        """The state of the device's generator."""
        state: torch.Tensor = self._call("get_rng_state", device_index)
        return state

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        """Restore what `get_rng_state()` returned."""
        self._attribute("set_rng_state")(new_state, *self._arguments(device_index))

    def default_generator(self, device_index: int) -> torch.Generator:
        """The generator that operations on that device draw from."""
        if hasattr(self._module, "init"):
            self._module.init()  # until then the tuple is empty
        index = 0 if self._is_cpu else device_index
        generator: torch.Generator = self._attribute("default_generators")[index]
        return generator

    # Streams

    @property
    def Stream(self) -> Any:
        """The class of this device's streams."""
        return self._attribute("Stream")

    @property
    def Event(self) -> Any:
        """The class of this device's events. `Event(enable_timing=True)` works on every accelerator."""
        return self._attribute("Event")

    def stream(self, stream: Any) -> AbstractContextManager[Any]:
        """A context in which work is queued on that stream."""
        context: AbstractContextManager[Any] = self._attribute("stream")(stream)
        return context

    def current_stream(self, device_index: int | None = None) -> Any:
        """The stream on which this thread's work is queued."""
        return self._call("current_stream", device_index)

    def default_stream(self, device_index: int | None = None) -> Any:
        """The stream that is current outside any `stream()`; the current one where torch names no default."""
        name = "default_stream" if hasattr(self._module, "default_stream") else "current_stream"
        return self._call(name, device_index)

    # Timing. The logger uses these on every call, so a subclass may supply faster versions.

    def _stream_finder(self, device_index: int | None) -> Callable[[], Any]:
        """A `current_stream` that always gives the same object for the same stream."""
        seen: dict[Any, Any] = {}
        return lambda: seen.setdefault(stream := self.current_stream(device_index), stream)

    def _timing_event(self, device_index: int | None) -> Any:
        return self.Event(enable_timing=True)

    def _capture_probe(self) -> Callable[[], bool]:
        return self.is_current_stream_capturing

    def _allow_background_queries(self, device_index: int | None) -> bool:
        """Prepare this thread to query events. False if that could disturb another thread's graph capture."""
        return not self.is_graph_capture_supported()

    def _queries_ruin_captures(self) -> bool:
        """Whether no thread, however it was prepared, may query an event while a graph is being captured."""
        return False

    def _has_queues_apart(self, stream: Any) -> bool:
        """Whether this new stream can wait without holding up the default one."""
        return False

    def _graph_launcher(self) -> tuple[Any, str] | None:
        """On a lazy device, the owner and the name of the function with which programs launch its graph."""
        return None

    def _pooled_streams(self, device_index: int | None) -> list[Any]:
        """The streams that torch hands out in turn, at normal and at high priority."""
        streams = []
        for priority in {0, self.Stream.priority_range()[1]}:
            pool = [self.Stream(device_index, priority)]
            while (stream := self.Stream(device_index, priority)) != pool[0]:
                pool.append(stream)
                if len(pool) > _MAX_POOL:
                    return []
            for _ in pool[1:]:  # completes a second round, so that the program gets the streams it would have
                self.Stream(device_index, priority)
            streams += pool
        return streams

    # Memory, in bytes

    def memory_allocated(self, device_index: int | None = None) -> int:
        """What tensors occupy now."""
        return int(self._call("memory_allocated", device_index))

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        """The peak of `memory_allocated()`."""
        return int(self._call("max_memory_allocated", device_index))

    def memory_reserved(self, device_index: int | None = None) -> int:
        """What the allocator holds now, in use or not."""
        if not hasattr(self._module, "memory_reserved"):
            return self.memory_allocated(device_index)
        return int(self._call("memory_reserved", device_index))

    def max_memory_reserved(self, device_index: int | None = None) -> int:
        """The peak of `memory_reserved()`."""
        if not hasattr(self._module, "max_memory_reserved"):
            return self.max_memory_allocated(device_index)
        return int(self._call("max_memory_reserved", device_index))

    def memory_stats(self, device_index: int | None = None) -> dict[str, Any]:
        """The vendor's own figures, and on every accelerator `torch.cuda`'s four keys for the ones above."""
        own = self._call("memory_stats", device_index) if hasattr(self._module, "memory_stats") else {}
        if all(key in own for key in _MEMORY_KEYS):
            return dict(own)
        figures = allocated = [self.memory_allocated(device_index), self.max_memory_allocated(device_index)]
        if not self._is_cpu:
            figures = [self.memory_reserved(device_index), self.max_memory_reserved(device_index)]
        return {**dict(zip(_MEMORY_KEYS, allocated + figures, strict=True)), **own}

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        """Start the peaks again from what is in use now."""
        self._call("reset_peak_memory_stats", device_index)

    def total_memory(self, device_index: int | None = None) -> int:
        """The size of the device's memory."""
        if hasattr(self._module, "get_device_properties"):
            index = self.current_device() if device_index is None else device_index
            return int(self._module.get_device_properties(index).total_memory)
        return int(self._call("mem_get_info", device_index)[1])

    def available_memory(self, device_index: int | None = None) -> int:
        """What is free on the device, counting other processes' use where the driver tells of it."""
        if hasattr(self._module, "mem_get_info"):
            return int(self._call("mem_get_info", device_index)[0])
        return max(0, self.total_memory(device_index) - self.memory_reserved(device_index))

    def memory_cached(self, device_index: int | None = None) -> int:
        """An older name for `memory_reserved()`."""
        return self.memory_reserved(device_index)

    def max_memory_cached(self, device_index: int | None = None) -> int:
        """An older name for `max_memory_reserved()`."""
        return self.max_memory_reserved(device_index)

    def reset_max_memory_allocated(self, device_index: int | None = None) -> None:
        """An older name for `reset_peak_memory_stats()`."""
        self.reset_peak_memory_stats(device_index)

    def reset_max_memory_cached(self, device_index: int | None = None) -> None:
        """An older name for `reset_peak_memory_stats()`."""
        self.reset_peak_memory_stats(device_index)

    def empty_cache(self) -> None:
        """Give unused memory back to the driver, where the allocator can."""
        if hasattr(self._module, "empty_cache"):
            self._module.empty_cache()

    def _counters(self, device_index: int | None) -> Figures:
        """Those of torch's caching allocator, on a device that has it."""
        module = self._module
        if not (hasattr(module, "memory_stats_as_nested_dict") and module.is_initialized()):
            return {}
        stats = module.memory_stats_as_nested_dict(*self._arguments(device_index))
        return {
            "device_frees": stats.get("num_device_free"),
            "allocator_retries": stats.get("num_alloc_retries"),
        }

    # Host memory

    def _reads_host_memory(self) -> bool:
        """Whether the device uses the host's memory directly, so that there is nothing to pin."""
        return self.is_synchronized_device()

    def pin_memory(
        self, tensor: torch.Tensor, make_copy: bool = True, match_shape: bool = True, *, align_bytes: int = 1
    ) -> torch.Tensor:
        """The CPU tensor in memory that the device can copy from while the host goes on.

        Args:
            tensor: A tensor on the CPU.
            make_copy: False to get an uninitialized buffer of the tensor's size and dtype.
            match_shape: False to get that buffer flat.
            align_bytes: The address is a multiple of this, or with 0 of the page size.
        """
        import torch

        self._require()
        if align_bytes < 0 or align_bytes & (align_bytes - 1):
            raise AcceleratorError(f"align_bytes={align_bytes} must be a power of two, or 0 for a page.")
        shape = tensor.shape if make_copy or match_shape else (tensor.numel(),)
        if align_bytes == 1:
            source = tensor if make_copy else torch.empty(shape, dtype=tensor.dtype, device="cpu")
            return source if self._reads_host_memory() else source.pin_memory()
        alignment = align_bytes or mmap.PAGESIZE
        padded = self.pin_empty(tensor.nbytes + alignment, dtype=torch.uint8)
        aligned = padded[-padded.data_ptr() % alignment :][: tensor.nbytes].view(tensor.dtype).view(shape)
        return aligned.copy_(tensor) if make_copy else aligned

    def pin_empty(self, *size: Any, dtype: torch.dtype, device: str | torch.device = "cpu") -> torch.Tensor:
        """Like `torch.empty`, in pinned memory."""
        import torch

        if str(device).partition(":")[0] != "cpu":
            raise AcceleratorError(f"Pinned memory is on the host, so device must be 'cpu', not {device!r}.")
        return self.pin_memory(torch.empty(*size or [()], dtype=dtype, device="cpu"))

    def pin_empty_like(
        self, tensor: torch.Tensor, device: str | torch.device = "cpu", dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """`pin_empty()` with the shape, and by default the dtype, of a tensor on any device."""
        return self.pin_empty(tensor.shape, dtype=dtype or tensor.dtype, device=device)

    def unpin_memory(self, tensor: torch.Tensor) -> None:
        """Nothing needs doing: torch takes pinned memory back when its last tensor is freed."""

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        """Whether `pin_memory()` has nothing left to do for this tensor."""
        return tensor.device.type == "cpu" if self._reads_host_memory() else tensor.is_pinned()

    # Types

    def is_bf16_supported(self) -> bool:
        """Whether the device computes in bfloat16."""
        if hasattr(self._module, "is_bf16_supported"):
            return bool(self._module.is_bf16_supported())
        return self._computes_in("bfloat16")

    def is_fp16_supported(self) -> bool:
        """Whether the device computes in float16."""
        return self._computes_in("float16")

    def is_fp64_supported(self) -> bool:
        """Whether the device computes in float64."""
        return self._computes_in("float64")

    @cached_property
    def _tried_dtypes(self) -> dict[str, bool]:
        return {}

    def _computes_in(self, dtype_name: str) -> bool:
        if (works := self._tried_dtypes.get(dtype_name)) is None:
            works = self._tried_dtypes[dtype_name] = self._try_dtype(dtype_name)
        return works

    def _try_dtype(self, dtype_name: str) -> bool:
        """Try it: some devices refuse a dtype, and others quietly use a narrower one."""
        import torch

        device, dtype = self.current_device_name(), getattr(torch, dtype_name)
        step = torch.finfo(dtype).eps
        try:
            total = torch.ones(1, dtype=dtype, device=device) + step
            return total.dtype == dtype and total.cpu().item() == 1 + step
        except (RuntimeError, TypeError):
            return False

    def supported_dtypes(self) -> list[torch.dtype]:
        """The floating-point types to train in: float32, and float16 and bfloat16 where they work."""
        import torch

        narrow = {torch.float16: self.is_fp16_supported(), torch.bfloat16: self.is_bf16_supported()}
        return [torch.float32, *(dtype for dtype, works in narrow.items() if works)]

    FloatTensor = _tensor_type("FloatTensor")
    DoubleTensor = _tensor_type("DoubleTensor")
    HalfTensor = _tensor_type("HalfTensor")
    BFloat16Tensor = _tensor_type("BFloat16Tensor")
    IntTensor = _tensor_type("IntTensor")
    LongTensor = _tensor_type("LongTensor")
    ByteTensor = _tensor_type("ByteTensor")

    def autocast(self, dtype: torch.dtype | None = None) -> torch.autocast:
        """A context of mixed precision on this device. The default dtype is torch's for the device."""
        import torch

        self._require()  # torch would only warn, and go on without autocast
        return torch.autocast(self.name, dtype=dtype)

    # Graphs and compiling

    def _graph_class(self) -> Any:
        return getattr(self._loaded[0], f"{self.name.upper()}Graph", None)

    def is_graph_capture_supported(self) -> bool:
        """Whether `create_graph()`, `capture_to_graph()` and `replay_graph()` work."""
        return self.is_available() and self._graph_class() is not None

    def is_current_stream_capturing(self) -> bool:
        """Whether work is being recorded into a graph. Events must not be timed or queried meanwhile."""
        capturing = getattr(self._module, "is_current_stream_capturing", None)
        return capturing is not None and bool(capturing())

    def create_graph(self) -> Any:
        """An empty graph for `capture_to_graph()`."""
        self._require_graphs()
        return self._graph_class()()

    def capture_to_graph(
        self, graph: Any, pool: Any = None, stream: Any = None
    ) -> AbstractContextManager[Any]:
        """A context whose work is recorded into the graph instead of being run."""
        self._require_graphs()
        context: AbstractContextManager[Any] = self._module.graph(graph, pool=pool, stream=stream)
        return context

    def replay_graph(self, graph: Any) -> None:
        """Run what the graph recorded."""
        self._require_graphs()
        graph.replay()

    def _require_graphs(self) -> None:
        self._require()
        if self._graph_class() is None:
            raise AcceleratorError(
                f"The {self.name} accelerator cannot capture graphs. Ask is_graph_capture_supported() first."
            )

    def is_triton_supported(self) -> bool:
        """Whether Triton is installed and can compile for the device."""
        return False

    def get_compile_backend(self) -> str:
        """The `backend` to give `torch.compile`."""
        return self._compile_backend

    def set_compile_backend(self, backend: str) -> None:
        """Change what `get_compile_backend()` answers, to a backend that torch knows."""
        if backend not in ("eager", "inductor", type(self)._compile_backend):  # listing takes seconds
            import torch

            self._loaded  # noqa: B018 (a vendor registers its backends as it is imported)
            known = torch.compiler.list_backends(exclude_tags=())
            if backend not in known:
                usual = ", ".join(["eager", *torch.compiler.list_backends()])
                raise AcceleratorError(f"{backend!r} is not a backend of torch.compile. Choices: {usual}.")
        self._compile_backend = backend

    def lazy_call(self, callback: Callable[[], object]) -> None:
        """Call it once the device has been initialised, which may be now."""
        from rankwise.accelerator._torch import call_when_initialized

        call_when_initialized(self._module, callback)

    def mark_step(self) -> None:
        """Run the graph that a lazy device has gathered so far. Elsewhere this does nothing."""

    # Profiler ranges

    @cached_property
    def _ranges(self) -> Any:
        from rankwise.accelerator._interface.ranges import Ranges

        return Ranges()

    def range_push(self, msg: str, domain: str | None = None, category: str | int | None = None) -> None:
        """Open a named range in the profiler's trace. `domain` and `category` are for NVTX."""
        self._ranges.push(msg)

    def range_pop(self, domain: str | None = None) -> None:
        """Close the range that this thread opened last, if there is one."""
        self._ranges.pop()
