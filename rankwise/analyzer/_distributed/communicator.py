"""The analyzer's collectives. They send only bytes, which no backend rounds or refuses."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

import rankwise.comm as dist
from rankwise.analyzer._model.arrays import Array
from rankwise.analyzer._model.errors import ErrorInfo
from rankwise.comm._bytes import all_gather_padded, padded, to_tensor

_LOG_NAME = "data_analyzer"
_SHORT_BYTES = 248
_CHUNK_BYTES = 2 << 20


class Communicator:
    """Every method is collective. With one rank nothing is sent, so no process group is needed."""

    def __init__(
        self, rank: int = 0, size: int = 1, group: Any = None, device: str | torch.device = "cpu"
    ) -> None:
        self.rank, self.size = rank, size
        self.is_root = rank == 0  # the rank that writes the files and shows the progress
        self._group, self._device = group, device
        self._propagated: BaseException | None = None  # an error that must not be sent again

    def all_gather(self, message: Any) -> list[Any]:
        """Every rank's message, which must be JSON-serializable. Raises if a rank sent an error instead."""
        return self._gather_or_raise(message, None)

    def barrier(self) -> None:
        self.all_gather(None)

    @contextlib.contextmanager
    def propagate_errors(self, *, barrier: bool = False) -> Iterator[None]:
        """If the block raises, the other ranks raise the same error in their next collective.

        That collective, and any in the block, must be `all_gather` or `barrier`, the two that carry errors.
        """
        try:
            yield
        except Exception as error:
            if error is not self._propagated and self.size > 1:
                self._gather_or_raise(None, error)
            raise
        if barrier:
            self.barrier()

    def all_to_all(self, array: Array, sent: Sequence[int], received: Sequence[int]) -> Array:
        """Send the next `sent[r]` entries to each rank r, and return those received, in rank order."""
        if self.size == 1:
            return array
        entry = _entry_bytes(array)
        outgoing, incoming = [count * entry for count in sent], [count * entry for count in received]
        send_slots, receive_slots = list(map(padded, outgoing)), list(map(padded, incoming))
        outbox = np.zeros(sum(send_slots), np.uint8)
        _copy(outgoing, _as_bytes(array), outgoing, outbox, send_slots)
        inbox = torch.empty(sum(receive_slots), dtype=torch.uint8, device=self._device)
        data = torch.from_numpy(outbox).to(self._device)
        dist.all_to_all_single(inbox, data, receive_slots, send_slots, group=self._group, log_name=_LOG_NAME)
        del outbox, data
        result = np.empty((sum(received), *array.shape[1:]), array.dtype)
        _copy(incoming, inbox.cpu().numpy(), receive_slots, _as_bytes(result), incoming)
        return result

    def gather_chunked(self, array: Array, take: Callable[[Array], None] | None = None) -> None:
        """Pass all ranks' entries, in order, to `take` on the root, a few MB at a time.

        An error in `take` is propagated, so the next collective must be `all_gather` or `barrier`.
        """
        edges = np.cumsum([0, *self.all_gather(len(array))])
        step = max(1, _CHUNK_BYTES // _entry_bytes(array))
        nothing = [0] * self.size
        for first in range(0, edges[-1], step):
            if first:
                self.barrier()  # raises if `take` failed on the previous chunk
            counts = np.diff(edges.clip(first, first + step)).tolist()
            own = array[max(0, first - edges[self.rank]) :][: counts[self.rank]]
            piece = self.all_to_all(own, [len(own), *nothing[1:]], counts if self.is_root else nothing)
            if self.is_root and take:
                with self.propagate_errors():
                    take(piece)

    def _gather_or_raise(self, message: Any, error: Exception | None) -> list[Any]:
        if self.size == 1:
            return [json.loads(json.dumps(message))]
        text = json.dumps([message, None if error is None else ErrorInfo.of(error)]).encode()
        try:
            replies = [json.loads(each) for each in self._gather_bytes(text)]
        except Exception as broken:
            self._propagated = broken  # the collective itself failed, so the others cannot be told
            raise
        failures = [(rank, ErrorInfo(*failure)) for rank, (_, failure) in enumerate(replies) if failure]
        if failures and error is None:
            rank, failure = failures[0]
            self._propagated = failure.exception(f"On rank {rank}: ")
            raise self._propagated
        if error is not None:
            self._propagated = error
        return [message for message, _ in replies]

    def _gather_bytes(self, text: bytes) -> list[bytes]:
        """Most messages are short, and travel with their length in a single call."""
        heads = self._gather_padded(len(text).to_bytes(8, "little") + text[:_SHORT_BYTES], 8 + _SHORT_BYTES)
        lengths = [int.from_bytes(head[:8], "little") for head in heads]
        whole = max(lengths) <= _SHORT_BYTES
        bodies = [head[8:] for head in heads] if whole else self._gather_padded(text, max(lengths))
        return [body[:length] for body, length in zip(bodies, lengths, strict=True)]

    def _gather_padded(self, text: bytes, width: int) -> list[bytes]:
        all_gather = partial(dist.all_gather_into_tensor, group=self._group, log_name=_LOG_NAME)
        return all_gather_padded(to_tensor(text, width, self._device), self.size, all_gather)


def _entry_bytes(array: Array) -> int:
    return array.itemsize * math.prod(array.shape[1:])


def _as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _copy(
    lengths: list[int], source: Array, source_slots: list[int], target: Array, target_slots: list[int]
) -> None:
    """Copy the first `lengths` bytes of each slot of `source` to the same slot of `target`."""
    read = written = 0
    for length, source_slot, target_slot in zip(lengths, source_slots, target_slots, strict=True):
        target[written : written + length] = source[read : read + length]
        read, written = read + source_slot, written + target_slot
