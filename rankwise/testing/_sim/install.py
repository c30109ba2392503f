"""Making torch's one spare device type into `sim`. That can be done once in a process, and not undone."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils import backend_registration

from rankwise.accelerator import AcceleratorError


def obstacle() -> str:
    """Why this process cannot have the device. Empty if it can."""
    if not hasattr(torch.UntypedStorage, "_swap_data_ptr_"):
        return f"torch {torch.__version__} cannot define a device in Python"
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        return f"{taken} has taken torch's one place for an outside device"
    return ""


def install() -> Any:
    from rankwise.testing._sim import backend, kernels
    from rankwise.testing._sim.memory import storage_over, supply_allocator
    from rankwise.testing._sim.module import DeviceModule

    module: Any = DeviceModule()
    backend_registration._setup_privateuseone_for_python_backend("sim", module)
    supply_allocator()
    # Registrations last as long as their Library does.
    module._libraries = [torch.library.Library(namespace, "IMPL") for namespace in ("aten", "_", "c10d")]
    kernels.register(*module._libraries[:2])
    backend.register(module._libraries[2])

    def restore(host: Any, location: str) -> Any:
        return storage_over(host) if location.partition(":")[0] == "sim" else None

    torch.serialization.register_package(0, lambda storage: None, restore)
    _try_backward()
    return module


def _try_backward() -> None:
    """autograd counts the devices once, at its first use, and fails obscurely on any that come later."""
    try:
        with torch.inference_mode(False), torch.enable_grad():
            torch.ones((), device="sim", requires_grad=True).neg().backward()
    except RuntimeError as error:
        raise AcceleratorError("this process had already run a backward pass without it") from error
