"""Sim tensors are plain tensors on a foreign device, whose storage points into a storage of the host's."""

from __future__ import annotations

import threading
from typing import Any

import torch

_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SET = torch.ops.aten.set_.source_Storage_storage_offset


def check_index(device: Any) -> None:
    index = device if isinstance(device, int | None) else torch.device(device).index
    if index is not None and index > 0:
        raise RuntimeError(f"Invalid device index {index}: each process has one sim device, sim:0.")


class Usage:
    """Bytes held by all sim storages."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a storage can be collected while its thread is in here
        self.now = self.peak = 0

    def add(self, nbytes: int) -> None:
        with self._lock:
            self.now += nbytes
            self.peak = max(self.peak, self.now)


USAGE = Usage()


class _Allocation:
    def __init__(self, nbytes: int) -> None:
        self._nbytes, self._usage = nbytes, USAGE
        USAGE.add(nbytes)

    def __del__(self) -> None:
        self._usage.add(-self._nbytes)


def _pointing_at(storage: Any, device: str) -> Any:
    pointer, nbytes = storage.data_ptr(), storage.nbytes()
    return torch._C._construct_storage_from_data_pointer(pointer, torch.device(device), nbytes)


def storage_over(host: torch.UntypedStorage) -> Any:
    """A storage on the device with the host storage's bytes, which it keeps alive."""
    storage = _pointing_at(host, "sim:0")
    storage.host, storage.allocation = host, _Allocation(host.nbytes())
    return storage


def _follow_host(storage: Any) -> None:
    host = getattr(storage, "host", None)
    if host is not None and (storage.data_ptr(), storage.nbytes()) != (host.data_ptr(), host.nbytes()):
        # torch swaps pointers only between storages of one size, or with an empty one.
        for target in (torch.UntypedStorage(), host):
            storage._swap_data_ptr_(_pointing_at(target, "sim:0"))
        del storage.allocation
        storage.allocation = _Allocation(host.nbytes())


def supply_allocator() -> None:
    """A device written in Python has no allocator, and torch crashes in the two places that ask for one."""
    storages: Any = torch.UntypedStorage
    make, resize = storages.__new__, storages.resize_

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if torch.device(kwargs.get("device") or "cpu").type == "sim":
            return storage_over(make(cls, *args))
        return make(cls, *args, **kwargs)

    def resize_(storage: Any, size: int) -> Any:
        resize(getattr(storage, "host", storage), size)
        _follow_host(storage)
        return storage

    storages.__new__, storages.resize_ = staticmethod(new), resize_


def _lay_out(tensor: torch.Tensor, storage: torch.UntypedStorage, like: torch.Tensor) -> torch.Tensor:
    _SET.redispatch(_CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride())
    if like.is_conj() or like.is_neg():
        torch._C._set_conj(tensor, like.is_conj())
        torch._C._set_neg(tensor, like.is_neg())
    return tensor


class HostViews:
    """Converts one call's arguments to host tensors and its results back. Nothing is copied."""

    def __init__(self) -> None:
        self.off_device: list[torch.Tensor] = []
        """The arguments that were not on the device."""
        self._pairs: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._storages: dict[int, Any] = {}

    def to_host(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.is_cpu or value.is_meta:
                self.off_device.append(value)
                return value
            alias = torch.empty(0, dtype=value.dtype, device="cpu")
            self._pairs[id(alias)] = alias, value
            return _lay_out(alias, self.to_host(value.untyped_storage()), value)
        if isinstance(value, list | tuple):
            return [self.to_host(item) for item in value]
        if isinstance(value, torch.UntypedStorage) and value.device.type != "cpu":
            host: Any = value.host if hasattr(value, "host") else _pointing_at(value, "cpu")
            self._storages[host._cdata] = value
            return host
        if isinstance(value, torch.device) and value.type == "sim":
            check_index(value)
            return torch.device("cpu")
        return value

    def to_device(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) in self._pairs:
                return self._pairs[id(value)][1]
            return _lay_out(torch._C._acc.create_empty_tensor((0,), value.dtype), self._storage(value), value)
        if isinstance(value, list | tuple):
            return type(value)(self.to_device(item) for item in value)
        return value

    def _storage(self, alias: torch.Tensor) -> Any:
        host = alias.untyped_storage()
        if host._cdata not in self._storages:
            self._storages[host._cdata] = storage_over(host)
        return self._storages[host._cdata]

    def carry_back_layouts(self) -> None:
        """After a call that writes to its arguments, which may have resized or reshaped them."""
        for alias, tensor in self._pairs.values():
            storage = self._storage(alias)
            _follow_host(storage)
            before = tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride()
            if before != (storage._cdata, alias.storage_offset(), alias.shape, alias.stride()):
                _lay_out(tensor, storage, alias)
