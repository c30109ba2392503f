"""Which device: one interface over CUDA, XPU, Gaudi, MPS, the CPU and plugins. Importing it loads no torch."""

from rankwise.accelerator._base import Accelerator
from rankwise.accelerator._errors import AcceleratorError
from rankwise.accelerator._selection import get_accelerator, set_accelerator

__all__ = ["Accelerator", "AcceleratorError", "get_accelerator", "set_accelerator"]
