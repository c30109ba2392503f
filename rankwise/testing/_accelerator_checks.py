"""The promises of the accelerator interface, each as a check that runs on the device itself."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Mapping

import torch

from rankwise.accelerator import Accelerator, AcceleratorError, DeviceReport, Limits
from rankwise.accelerator._common.report import THROTTLE_REASONS

_PROBE_BYTES = 64 << 20  # large enough that an allocator cannot serve it from what it holds already
_PAUSE_MS = 20
_TENSOR_TYPES = ["FloatTensor", "DoubleTensor", "HalfTensor", "BFloat16Tensor"]
_TENSOR_TYPES += ("IntTensor", "LongTensor", "ByteTensor")


def expect(holds: object, promise: str) -> None:
    if not holds:
        raise AssertionError(promise)


def _finish(accelerator: Accelerator) -> None:
    accelerator.mark_step()
    accelerator.synchronize()


def _ones(accelerator: Accelerator, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.ones(shape, dtype=dtype, device=accelerator.current_device_name())


def _names(accelerator: Accelerator) -> None:
    name = accelerator.name
    expect(accelerator.device_name() == name, f"device_name() must be {name!r}")
    expect(accelerator.device_name(0) in (name, f"{name}:0"), f"device_name(0) must be {name} or {name}:0")
    backend = accelerator.communication_backend_name()
    expect(isinstance(backend, str) and backend, "communication_backend_name() must be a name")
    for question in (
        accelerator.is_synchronized_device,
        accelerator.use_host_timers,
        accelerator.resolves_data_dependency,
        accelerator.handles_memory_backpressure,
        accelerator.is_triton_supported,
    ):
        expect(isinstance(question(), bool), f"{question.__name__}() must be True or False")


def _communication(accelerator: Accelerator) -> None:
    index = accelerator.current_device()
    accelerator.bind_device(index, None)
    expect(accelerator.current_device() == index, "bind_device() must pick the device at the local rank")
    place = accelerator.communication_device_name().partition(":")[0]
    expect(place in (accelerator.name, "cpu"), "communication_device_name() must be the device or the CPU")
    limits = accelerator.backend_limits(accelerator.communication_backend_name())
    expect(isinstance(limits, Limits | None), "backend_limits() must return Limits or None")
    expect(isinstance(accelerator.process_group_options(), dict), "process_group_options() must be a dict")


def _devices(accelerator: Accelerator) -> None:
    expect(accelerator.is_available() is True, "is_available() must be True")
    index = accelerator.current_device()
    expect(0 <= index < accelerator.device_count(), "current_device() must be below device_count()")
    accelerator.set_device(index)
    with accelerator.device(index), accelerator.device():
        expect(accelerator.current_device() == index, "set_device() and device() must select that device")
    current = accelerator.current_device_name()
    expect(current == accelerator.device_name(index), "current_device_name() must name current_device()")
    tensor = _ones(accelerator, 3) * 2
    _finish(accelerator)
    accelerator.synchronize(index)
    expect(tensor.cpu().tolist() == [2, 2, 2], "the device must compute")
    expect(accelerator.on_accelerator(tensor), "on_accelerator() must be true of a tensor on the device")
    elsewhere = torch.empty(1, device="meta" if accelerator.name == "cpu" else "cpu")
    expect(not accelerator.on_accelerator(elsewhere), "on_accelerator() must be false of any other tensor")
    called: list[None] = []
    accelerator.lazy_call(lambda: called.append(None))
    expect(len(called) == 1, "lazy_call() must call back at once on a device that is in use")


def _random_numbers(accelerator: Accelerator) -> None:
    def draw() -> list[float]:
        return torch.rand(8, device=accelerator.current_device_name()).cpu().tolist()

    index = accelerator.current_device()
    before = accelerator.get_rng_state()
    try:
        for seed in (accelerator.manual_seed, accelerator.manual_seed_all):
            seed(1234)
            first = draw()
            expect(accelerator.initial_seed() == 1234, f"initial_seed() must follow {seed.__name__}()")
            seed(1234)
            expect(draw() == first, f"{seed.__name__}() must make the same numbers again")
            seed(4321)
            expect(draw() != first, f"{seed.__name__}() must make other numbers from another seed")
        generator = accelerator.default_generator(index)
        expect(generator.initial_seed() == 4321, "default_generator() must be the one that is seeded")
        state, numbers = accelerator.get_rng_state(index), draw()
        accelerator.set_rng_state(state, index)
        expect(draw() == numbers, "set_rng_state() must restore what get_rng_state() returned")
        expect(callable(accelerator.random().manual_seed), "random() must be a module like torch.random")
    finally:
        accelerator.set_rng_state(before)


def _streams(accelerator: Accelerator) -> None:
    index = accelerator.current_device()
    main, side = accelerator.current_stream(), accelerator.Stream()
    expect(accelerator.current_stream(index) == main, "current_stream() must default to the current device")
    expect(accelerator.default_stream(index) != side, "a new Stream must not be default_stream()")
    tensor = _ones(accelerator, 4)
    side.wait_stream(main)
    with accelerator.stream(side):
        expect(accelerator.current_stream() == side, "stream() must make that stream the current one")
        tensor.add_(1)
    expect(accelerator.current_stream() == main, "leaving stream() must restore the stream")
    main.wait_event(side.record_event())
    expect(tensor.cpu().tolist() == [2] * 4, "wait_event() must order the work of two streams")
    side.synchronize()
    expect(side.query(), "a stream must be idle after its synchronize()")


def _events(accelerator: Accelerator) -> None:
    start, end = accelerator.Event(enable_timing=True), accelerator.Event(enable_timing=True)
    tensor = _ones(accelerator, 4)
    began = time.perf_counter()
    start.record()
    start.synchronize()
    time.sleep(_PAUSE_MS / 1e3)
    tensor.add_(1)
    end.record(accelerator.current_stream())
    end.wait()
    end.synchronize()
    host_ms = (time.perf_counter() - began) * 1e3
    expect(start.query() and end.query(), "an event must have finished after its synchronize()")
    measured = start.elapsed_time(end)
    expect(
        _PAUSE_MS / 2 <= measured <= host_ms * 2,
        f"elapsed_time() must be in milliseconds: it gave {measured:g} for {_PAUSE_MS} to {host_ms:.0f} ms",
    )


def _memory(accelerator: Accelerator) -> None:
    index, margin = accelerator.current_device(), _PROBE_BYTES // 2
    _finish(accelerator)
    before = accelerator.memory_allocated()
    tensor = _ones(accelerator, _PROBE_BYTES // 4)
    _finish(accelerator)
    used = accelerator.memory_allocated(index)
    expect(used - before >= margin, "memory_allocated() must count a new tensor, in bytes")
    for figure in (accelerator.memory_reserved, accelerator.memory_cached, accelerator.total_memory):
        expect(figure(index) >= used - margin, f"{figure.__name__}() must cover memory_allocated()")
    free = accelerator.available_memory(index)
    expect(0 <= free <= accelerator.total_memory(), "available_memory() must be within total_memory()")
    current = accelerator.memory_stats(index).get("allocated_bytes.all.current", 0)
    expect(current >= margin, "memory_stats() must have torch.cuda's keys")
    del tensor
    _finish(accelerator)
    accelerator.empty_cache()
    expect(used - accelerator.memory_allocated() >= margin, "memory_allocated() must fall as tensors go")
    for peak in ("max_memory_allocated", "max_memory_reserved", "max_memory_cached"):
        expect(getattr(accelerator, peak)(index) >= used, f"{peak}() must keep the peak")
    accelerator.reset_peak_memory_stats(index)
    expect(used - accelerator.max_memory_allocated() >= margin, "reset_peak_memory_stats() must clear peaks")
    accelerator.reset_max_memory_allocated(index)
    accelerator.reset_max_memory_cached(index)


def _pinned_memory(accelerator: Accelerator) -> None:
    pinned = accelerator.pin_memory(torch.arange(4, device="cpu"))
    expect(pinned.is_cpu and pinned.tolist() == [0, 1, 2, 3], "pin_memory() must keep the values on the host")
    expect(accelerator.is_pinned(pinned), "is_pinned() must be true of what pin_memory() returned")
    for empty in (accelerator.pin_empty(4, dtype=pinned.dtype), accelerator.pin_empty_like(pinned)):
        right = (empty.shape, empty.dtype) == (pinned.shape, pinned.dtype) and accelerator.is_pinned(empty)
        expect(right, "pin_empty() and pin_empty_like() must give pinned memory of that shape and dtype")
        accelerator.unpin_memory(empty)


def _types(accelerator: Accelerator) -> None:
    supported = accelerator.supported_dtypes()
    expect(torch.float32 in supported, "supported_dtypes() must hold float32")
    for dtype, question in ((torch.float16, "is_fp16_supported"), (torch.bfloat16, "is_bf16_supported")):
        claimed = getattr(accelerator, question)()
        expect(claimed == (dtype in supported), f"supported_dtypes() must agree with {question}()")
    floats = [*supported, *([torch.float64] if accelerator.is_fp64_supported() else [])]
    for dtype in floats:
        step = torch.finfo(dtype).eps
        total = (_ones(accelerator, 1, dtype=dtype) + step).cpu().item()
        expect(total == 1 + step, f"{dtype} is said to be supported, so it must keep its precision")
    for name in _TENSOR_TYPES:
        dtype = getattr(torch, name).dtype
        if dtype in floats or not dtype.is_floating_point:
            tensor = getattr(accelerator, name)([1, 2])
            right = tensor.dtype == dtype and accelerator.on_accelerator(tensor)
            expect(right and tensor.cpu().tolist() == [1, 2], f"{name} must make {dtype} on the device")


def _autocast(accelerator: Accelerator) -> None:
    matrix = _ones(accelerator, 2, 2)
    for dtype in accelerator.supported_dtypes():
        if dtype.itemsize == 2:
            with accelerator.autocast(dtype):
                expect(torch.mm(matrix, matrix).dtype == dtype, f"autocast({dtype}) must multiply in it")


def _graphs(accelerator: Accelerator) -> None:
    expect(accelerator.is_current_stream_capturing() is False, "no capture is under way")
    if not accelerator.is_graph_capture_supported():
        with contextlib.suppress(AcceleratorError):
            accelerator.create_graph()
            expect(False, "create_graph() must raise AcceleratorError where graphs are not supported")
        return
    counter, graph = _ones(accelerator, 1), accelerator.create_graph()
    counter.add_(1)  # a kernel cannot be loaded during a capture
    _finish(accelerator)
    with accelerator.capture_to_graph(graph):
        capturing = accelerator.is_current_stream_capturing()
        counter.add_(1)
    expect(capturing, "is_current_stream_capturing() must be true inside capture_to_graph()")
    _finish(accelerator)
    before = counter.cpu().item()
    accelerator.replay_graph(graph)
    _finish(accelerator)
    expect(counter.cpu().item() == before + 1, "replay_graph() must run the captured work once")


def _device_report(accelerator: Accelerator) -> None:
    before, after = (accelerator.device_report(index) for index in (None, accelerator.current_device()))
    expect(isinstance(before, DeviceReport), "device_report() must return a DeviceReport")
    figures = {name: own for name, own in vars(after).items() if own is not None}
    reasons, fallbacks = figures.pop("throttled", ()), figures.pop("cpu_fallbacks", {})
    is_known = isinstance(reasons, tuple) and set(reasons) <= set(THROTTLE_REASONS)
    expect(is_known, f"throttled must be a tuple of some of {THROTTLE_REASONS}, not {reasons!r}")
    expect(isinstance(fallbacks, Mapping), "cpu_fallbacks must map operators to counts")
    for name, own in (figures | dict(fallbacks)).items():
        most = 1 if name.endswith(("_share", "utilization")) else math.inf
        expect(
            isinstance(own, int | float) and 0 <= own <= most, f"{name} must be from 0 to {most}, not {own!r}"
        )
    for name in ("device_frees", "allocator_retries", "syncs", "graph_compiles", "graph_compile_seconds"):
        expect(figures.get(name, 0) >= (getattr(before, name) or 0), f"{name} is a total, and must not fall")


def _compiling(accelerator: Accelerator) -> None:
    before = accelerator.get_compile_backend()
    accelerator.set_compile_backend("eager")
    chosen = accelerator.get_compile_backend()
    accelerator.set_compile_backend(before)
    expect(chosen == "eager", "get_compile_backend() must follow set_compile_backend()")


def _profiler_ranges(accelerator: Accelerator) -> None:
    for name in ("outer", "inner"):
        accelerator.range_push(name)
    accelerator.range_pop()
    accelerator.range_pop()


def _launching(accelerator: Accelerator) -> None:
    variables = accelerator.visible_devices_envs()
    for listed in (accelerator.export_envs(), variables):
        is_names = isinstance(listed, list) and all(isinstance(name, str) and name for name in listed)
        expect(is_names, "export_envs() and visible_devices_envs() must be lists of names")
    for inherited, expected in (({}, "0,2"), (dict.fromkeys(variables, "1,4,5,2"), "1,5")):
        env = {"OTHER": "kept", **inherited}
        accelerator.set_visible_devices_envs(env, [0, 2])
        expect(
            env == {"OTHER": "kept", **dict.fromkeys(variables, expected)},
            f"set_visible_devices_envs({inherited}, [0, 2]) must list {expected}, but made {env}",
        )


CHECKS: dict[str, Callable[[Accelerator], None]] = {
    "names": _names,
    "devices": _devices,
    "communication": _communication,
    "random numbers": _random_numbers,
    "streams": _streams,
    "events": _events,
    "memory": _memory,
    "device report": _device_report,
    "pinned memory": _pinned_memory,
    "types": _types,
    "autocast": _autocast,
    "graphs": _graphs,
    "compiling": _compiling,
    "profiler ranges": _profiler_ranges,
    "launching": _launching,
}


def check_accelerator(accelerator: Accelerator) -> None:
    """Use every method on the current device, and raise AssertionError at the first broken promise.

    An absent device raises AcceleratorError. The generator is left as it was; the memory peaks are reset.
    """
    if not isinstance(accelerator, Accelerator):
        raise TypeError(
            f"check_accelerator() takes an instance of an Accelerator subclass, not {accelerator!r}."
        )
    accelerator._require()
    for topic, check in CHECKS.items():
        try:
            check(accelerator)
        except Exception as error:
            what = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
            name = type(accelerator).__name__
            raise AssertionError(f"{name} fails the check of {topic}: {what}") from error
