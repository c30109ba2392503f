"""Which device: one interface over CUDA, XPU, Gaudi, MPS, the CPU and plugins. It loads torch late."""

from rankwise.accelerator import real_accelerator as real_accelerator
from rankwise.accelerator._common.backends import Limits
from rankwise.accelerator._common.errors import AcceleratorError
from rankwise.accelerator._common.report import DeviceReport
from rankwise.accelerator._interface.accelerator import Accelerator
from rankwise.accelerator._selection import get_accelerator, set_accelerator

__all__ = ["Accelerator", "AcceleratorError", "DeviceReport", "Limits", "get_accelerator", "set_accelerator"]
