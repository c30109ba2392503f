"""Where a tensor's elements lie, which decides whether two calls touch the same memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from rankwise._common.errors import InputError

Span = tuple[int, int]
"""The address of a tensor's first byte, and the one after its last."""


def span(tensor: Tensor) -> Span:
    """A tensor without an address, such as a sparse one, overlaps only itself."""
    if tensor.layout is not torch.strided or not (start := tensor.data_ptr()):
        return id(tensor), id(tensor) + 1
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.element_size()


def spans(tensors: Iterable[Tensor]) -> list[Span]:
    return [span(tensor) for tensor in tensors if tensor.numel()]


def overlap(first: list[Span], second: list[Span]) -> bool:
    reached = [0, 0]
    for (start, end), side in sorted([(own, 0) for own in first] + [(own, 1) for own in second]):
        if start < reached[1 - side]:
            return True
        reached[side] = max(reached[side], end)
    return False


def require_writable(tensor: Tensor) -> None:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    if tensor.numel() and any(size > 1 and stride == 0 for size, stride in steps):
        raise InputError(
            f"A tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()} cannot hold a result, "
            "since its elements share memory, as after expand(). Pass a clone() of it."
        )
