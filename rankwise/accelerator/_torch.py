"""Every private name of torch that this package uses."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])

GLOO_SCATTERS_SUMS_ONLY = torch.__version__ < "2.13"
"""In torch 2.8 gloo's reduce-scatter adds, whatever it is asked. 2.13 is the first known to be right."""

BLOCKING_LAUNCHES = "CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING"
"""With one of these variables at 1, the host waits for each kernel."""
COPY_METHODS = "cuda", "xpu", "hpu", "npu"
"""The methods that move a tensor to a device."""
GRAPH_FILES = "cuda/graphs.py", "xpu/graphs.py"

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def require_supported_torch() -> None:
    """Our metadata sets no lower bound on torch, because pip would meet it by replacing a vendor's build."""
    if torch.__version__ < "2.8.0a0":
        raise ImportError(
            f"rankwise needs torch 2.8 or later, but this is torch {torch.__version__}. Upgrade torch. On "
            "Gaudi, use the container or installer of release 1.23 or later: do not upgrade torch with pip."
        )


def call_when_initialized(module: Any, callback: Callable[[], object]) -> None:
    if hasattr(module, "_lazy_call"):
        module._lazy_call(callback)
    else:
        callback()


def device_types() -> list[str]:
    """The device types that this build of torch, or a package that extends it, has a module for."""
    built = torch.accelerator.current_accelerator()
    names = [torch._C._get_privateuse1_backend_name(), *([] if built is None else [built.type])]
    return [name for name in dict.fromkeys(names) if hasattr(torch, name)]


def is_device_type(name: str) -> bool:
    """Whether torch knows the name as a device with a module of its own."""
    try:
        return torch.device(name).type == name and hasattr(getattr(torch, name, None), "is_available")
    except RuntimeError:
        return False


def default_backend(device_type: str) -> str | None:
    """The backend that torch, or the device's own package, registered for it."""
    return torch.distributed.Backend.default_device_backend_map.get(device_type)


def cuda_stream_finder(index: int) -> Callable[[], Any]:
    """`torch.cuda.current_stream(index)` in a tenth of its time, most of which goes into a new object."""
    seen: dict[int, Any] = {}
    handle_of = torch._C._cuda_getCurrentRawStream

    def current() -> Any:
        stream = seen.get(handle := handle_of(index))
        return seen.setdefault(handle, torch.cuda.current_stream(index)) if stream is None else stream

    return current


def graph_classes() -> list[type]:
    """The classes with which this torch captures and replays a device's work."""
    places = (torch.cuda, "CUDAGraph"), (torch.xpu, "XPUGraph"), (torch.accelerator, "Graph")
    found = [getattr(module, name, None) for module, name in places]
    return [kind for kind in found if isinstance(kind, type) and hasattr(kind, "capture_begin")]


def nvml_identity(index: int | None) -> str | int:
    """A GPU's UUID or, if asking for that would start the driver, its likely index in NVML's order."""
    if torch.cuda.is_initialized():
        return str(torch.cuda.get_device_properties(index).uuid)
    return torch.cuda._get_nvml_device_index(index or 0)


def allows_tf32() -> bool:
    """Reading the older setting raises in a program that has used the newer one."""
    matmul = torch.backends.cuda.matmul
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def pinned_requests() -> int:
    """Each read of a scalar from a GPU, such as `item()`, asks for a little pinned memory."""
    return int(torch.cuda.host_memory_stats_as_nested_dict()["active_requests"]["allocated"])


def mps_generator() -> torch.Generator:
    return torch.mps._get_default_mps_generator()


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
