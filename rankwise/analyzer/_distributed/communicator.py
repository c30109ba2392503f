"""The ranks of one analysis. They exchange only bytes, which no vendor's library rounds or refuses."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

import rankwise.comm as dist
from rankwise.analyzer._model.arrays import Array
from rankwise.analyzer._model.errors import Failure

_LOG_NAME = "data_analyzer"
_SHORT_MESSAGE = 248
_FUNNEL_BYTES = 2 << 20


class Team:
    """Every method is collective. A team of one never communicates, so it needs no process group."""

    def __init__(
        self, rank: int = 0, size: int = 1, group: Any = None, device: str | torch.device = "cpu"
    ) -> None:
        self.rank, self.size = rank, size
        self._group, self._device = group, device
        self._agreed: BaseException | None = None

    @property
    def writes(self) -> bool:
        return self.rank == 0

    def share(self, message: Any) -> list[Any]:
        """Every rank's message, which is anything that JSON holds. Raises if a rank has failed instead."""
        return self._share(message, None)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all. It may call `share`, and no other collective."""
        with self.telling():
            yield
        self.share(None)

    @contextlib.contextmanager
    def telling(self) -> Iterator[None]:
        """If the block raises, the other ranks raise in their next collective, which must be a `share`."""
        try:
            yield
        except Exception as error:
            if error is not self._agreed and self.size > 1:
                self._share(None, error)
            raise

    def exchange(self, array: Array, sent: Sequence[int], received: Sequence[int]) -> Array:
        """Send each rank the next so many entries, and get what the ranks sent here, in their order."""
        if self.size == 1:
            return array
        entry = _entry_bytes(array)
        outgoing, incoming = [count * entry for count in sent], [count * entry for count in received]
        send_slots, receive_slots = list(map(_padded, outgoing)), list(map(_padded, incoming))
        outbox = np.zeros(sum(send_slots), np.uint8)
        _copy(outgoing, _as_bytes(array), outgoing, outbox, send_slots)
        inbox = torch.empty(sum(receive_slots), dtype=torch.uint8, device=self._device)
        dist.all_to_all_single(
            inbox, self._on_device(outbox), receive_slots, send_slots, group=self._group, log_name=_LOG_NAME
        )
        del outbox
        result = np.empty((sum(received), *array.shape[1:]), array.dtype)
        _copy(incoming, inbox.cpu().numpy(), receive_slots, _as_bytes(result), incoming)
        return result

    def funnel(self, array: Array, take: Callable[[Array], None] | None = None) -> None:
        """Pass all ranks' entries, in order, to `take` on the rank that writes, a few MB at a time.

        A failure of `take` is told as by `telling`, so the next collective must be a `share`.
        """
        edges = np.cumsum([0, *self.share(len(array))])
        step = max(1, _FUNNEL_BYTES // _entry_bytes(array))
        nothing = [0] * self.size
        for first in range(0, edges[-1], step):
            if first:
                self.share(None)
            counts = np.diff(edges.clip(first, first + step)).tolist()
            own = array[max(0, first - edges[self.rank]) :][: counts[self.rank]]
            piece = self.exchange(own, [len(own), *nothing[1:]], counts if self.writes else nothing)
            if self.writes and take:
                with self.telling():
                    take(piece)

    def _share(self, message: Any, error: Exception | None) -> list[Any]:
        if self.size == 1:
            return [json.loads(json.dumps(message))]
        text = json.dumps([message, None if error is None else Failure.of(error)]).encode()
        try:
            letters = [json.loads(letter) for letter in self._gather(text)]
        except Exception as broken:
            self._agreed = broken  # there is no telling the others any more
            raise
        failures = [(rank, Failure(*failure)) for rank, (_, failure) in enumerate(letters) if failure]
        if failures and error is None:
            rank, failure = failures[0]
            self._agreed = failure.exception(f"On rank {rank}: ")
            raise self._agreed
        if error is not None:
            self._agreed = error
        return [message for message, _ in letters]

    def _gather(self, text: bytes) -> list[bytes]:
        """Most messages are short, and travel with their length in a single call."""
        heads = self._all_gather(len(text).to_bytes(8, "little") + text[:_SHORT_MESSAGE], 8 + _SHORT_MESSAGE)
        lengths = [int.from_bytes(head[:8], "little") for head in heads]
        whole = max(lengths) <= _SHORT_MESSAGE
        bodies = [head[8:] for head in heads] if whole else self._all_gather(text, max(lengths))
        return [body[:length] for body, length in zip(bodies, lengths, strict=True)]

    def _all_gather(self, text: bytes, width: int) -> list[bytes]:
        width = _padded(width)
        inbox = torch.empty(self.size * width, dtype=torch.uint8, device=self._device)
        outbox = self._on_device(np.frombuffer(bytearray(text.ljust(width)), np.uint8))
        dist.all_gather_into_tensor(inbox, outbox, group=self._group, log_name=_LOG_NAME)
        return [row.tobytes() for row in inbox.cpu().numpy().reshape(self.size, width)]

    def _on_device(self, array: Array) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)


def _padded(nbytes: int) -> int:
    """Some libraries skip a tensor that is empty, and resize one of an odd number of bytes."""
    return max(8, nbytes + -nbytes % 8)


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
