"""Presents any tensor to a transport as flat host memory, and carries results back to it."""

import ctypes
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from rankwise._common.errors import InputError
from rankwise.accelerator._selection import accelerator_for
from rankwise.comm._memory import overlap, require_writable
from rankwise.comm._reduction import Reduction

ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_Result = TypeVar("_Result")


class Part(NamedTuple):
    """Contiguous bytes in host memory. It is far quicker to make than a view of a tensor."""

    address: int
    nbytes: int
    owner: object
    """What keeps that memory alive."""

    def tensor(self) -> Tensor:
        if not self.nbytes:
            return host_empty(0)
        memory = (ctypes.c_char * self.nbytes).from_address(self.address)
        memory.owner = self.owner  # type: ignore[attr-defined]
        return torch.frombuffer(memory, dtype=torch.uint8)


NOTHING = Part(0, 0, None)


def part_of(data: Tensor) -> Part:
    return Part(data.data_ptr(), data.nbytes, data)


def split(whole: Part, sizes: Sequence[int]) -> list[Part]:
    addresses = accumulate(sizes, initial=whole.address)
    return [Part(address, size, whole.owner) for address, size in zip(addresses, sizes, strict=False)]


def parts_overlap(first: Sequence[Part], second: Sequence[Part]) -> bool:
    return overlap(*([(at, at + size) for at, size, _ in parts if size] for parts in (first, second)))


def host_empty(count: int, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Flat host memory, whatever the user's default device."""
    return torch.empty(count, dtype=dtype, device="cpu")


def as_bytes(data: Tensor) -> Tensor:
    return data.view(torch.uint8)


def await_device(device: torch.device) -> None:
    """Kernels still queued by the caller may use the memory that another thread is about to read or fill."""
    if device.type != "cpu":
        accelerator_for(device.type).current_stream(device.index).synchronize()


class Staging:
    """The buffers of one call. Contiguous host tensors are used in place, and others are copied.

    Take the buffers on the caller's thread, so that they follow its stream's work. Any thread may `run`.
    The copies are made only then, since until then an earlier call may still be writing the tensors.
    """

    def __init__(self) -> None:
        self._reads: list[tuple[Tensor, Tensor]] = []
        self._write_backs: list[tuple[Tensor, Tensor]] = []

    def read(self, tensors: Sequence[Tensor]) -> Tensor:
        """The tensors' elements, concatenated."""
        return self._buffer(tensors, read=True, write=False)

    def update(self, tensors: Sequence[Tensor]) -> Tensor:
        """Like `read`, but changes to the buffer are written back to the tensors."""
        return self._buffer(tensors, read=True, write=True)

    def write(self, tensors: Sequence[Tensor], *, apart_from: Tensor | None = None) -> Tensor:
        """An output buffer for the tensors that does not overlap `apart_from`."""
        return self._buffer(tensors, read=False, write=True, apart_from=apart_from)

    def part(self, tensor: Tensor, *, read: bool, write: bool, in_place: bool = True) -> Part:
        """One tensor's bytes, for a call that only moves them."""
        if in_place and _is_flat_host_tensor(tensor):
            return Part(tensor.data_ptr(), tensor.nbytes, tensor.data)
        return part_of(self._buffer([tensor], read=read, write=write, in_place=False))

    def fill(self) -> None:
        """Copy the inputs to their buffers, if that has not been done."""
        while self._reads:
            tensor, buffer = self._reads.pop()
            buffer.copy_(tensor if tensor.is_cpu or buffer.is_pinned() else tensor.cpu())

    def run(self, step: Callable[[], _Result]) -> _Result:
        """Fill the buffers, communicate, then copy the output buffers back to their tensors."""
        # Inference tensors can be written only in inference mode, which is local to a thread.
        with torch.inference_mode():
            self.fill()
            result = step()
            for tensor, buffer in self._write_backs:
                tensor.copy_(buffer)
        return result

    def _buffer(
        self,
        tensors: Sequence[Tensor],
        *,
        read: bool,
        write: bool,
        apart_from: Tensor | None = None,
        in_place: bool = True,
    ) -> Tensor:
        for tensor in tensors:
            if tensor.layout is not torch.strided or tensor.is_meta:
                raise InputError(
                    f"Expected a dense tensor with data, not a {tensor.layout} one on {tensor.device}."
                )
        require_one_dtype(tensors)
        if in_place and len(tensors) == 1 and _is_flat_host_tensor(tensors[0]):
            # `.data` hides the write from autograd, as torch's own backends do.
            flat = tensors[0].data.as_strided((tensors[0].numel(),), (1,))
            if apart_from is None or not share_memory(flat, apart_from):
                return flat
        counts = [tensor.numel() for tensor in tensors]
        whole = _host_buffer(sum(counts), tensors[0]) if tensors else host_empty(0)
        for tensor, piece in zip(tensors, whole.split(counts), strict=True):
            tensor = tensor.data if type(tensor) in ORDINARY_TYPES else tensor.detach()
            buffer = piece.view(tensor.shape)
            if read:
                self._reads.append((tensor, buffer))
            if write:
                require_writable(tensor)
                self._write_backs.append((tensor, buffer))
        for device in {tensor.device for tensor in tensors}:
            await_device(device)
        return whole


def require_one_dtype(tensors: Sequence[Tensor]) -> None:
    for tensor in tensors:
        if tensor.dtype is not tensors[0].dtype:
            raise InputError(f"The tensors must share a dtype: found {tensors[0].dtype} and {tensor.dtype}.")


def _host_buffer(count: int, like: Tensor) -> Tensor:
    """A device copies far faster to and from pinned memory, which torch keeps for the next call."""
    is_pinned = like.is_cuda or like.is_xpu
    return torch.empty(count, dtype=like.dtype, device="cpu", pin_memory=is_pinned)


def usable_in_place(tensor: Tensor, reduction: Reduction) -> bool:
    """Whether a transport can reduce `tensor` as it is, on this thread, with no staging."""
    return (
        type(tensor) in ORDINARY_TYPES
        and tensor.dtype in reduction.dtypes
        and reduction.factor is None
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and (not tensor.is_inference() or torch.is_inference_mode_enabled())
    )


def share_memory(first: Tensor, second: Tensor) -> bool:
    """Whether two contiguous tensors share memory."""
    one, other = first.data_ptr(), second.data_ptr()
    return one < other + second.nbytes and other < one + first.nbytes


def _is_flat_host_tensor(tensor: Tensor) -> bool:
    ordinary = type(tensor) in ORDINARY_TYPES and not tensor.is_conj() and not tensor.is_neg()
    return ordinary and tensor.is_cpu and tensor.layout is torch.strided and tensor.is_contiguous()
