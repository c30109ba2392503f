"""The module from which programs written for DeepSpeed import these two functions."""

from rankwise.accelerator._selection import get_accelerator, set_accelerator

__all__ = ["get_accelerator", "set_accelerator"]
