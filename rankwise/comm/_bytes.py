"""Byte strings as tensors on a device. No backend rounds or refuses bytes."""

from collections.abc import Callable

import torch
from torch import Tensor


def padded(nbytes: int) -> int:
    """Some backends skip an empty tensor, and resize one that has an odd number of bytes."""
    return max(8, nbytes + -nbytes % 8)


def to_tensor(data: bytes, width: int, device: str | torch.device) -> Tensor:
    """`data` on the device, padded with zeros to at least `width` bytes."""
    return torch.frombuffer(bytearray(data.ljust(padded(width), b"\0")), dtype=torch.uint8).to(device)


def to_bytes(tensor: Tensor) -> bytes:
    return tensor.cpu().numpy().tobytes()


def all_gather_padded(own: Tensor, size: int, all_gather: Callable[[Tensor, Tensor], object]) -> list[bytes]:
    """Every rank's `own`, which `to_tensor` has padded to the same width on all of them."""
    all_gather(gathered := own.new_empty(size * len(own)), own)
    return [to_bytes(row) for row in gathered.cpu().view(size, -1)]
