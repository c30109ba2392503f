"""Distributed PyTorch on any accelerator, with a true account of where communication time goes."""

# `import torch` imports this module through an entry point, so it must load nothing, not even `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from rankwise.accelerator import get_accelerator

__version__ = "0.1.0"
__all__ = ["get_accelerator"]


def __getattr__(name: str) -> object:
    if name == "get_accelerator":
        from rankwise.accelerator import get_accelerator

        return get_accelerator
    raise AttributeError(f"module 'rankwise' has no attribute {name!r}")
