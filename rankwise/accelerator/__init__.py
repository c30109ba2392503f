"""Which device: one interface over CUDA, XPU, Gaudi, MPS, the CPU and plugins. It loads torch late."""

from rankwise.accelerator._base import Accelerator
from rankwise.accelerator._errors import AcceleratorError
from rankwise.accelerator._limits import Limits
from rankwise.accelerator._selection import get_accelerator, set_accelerator

__all__ = ["Accelerator", "AcceleratorError", "Limits", "get_accelerator", "set_accelerator"]
