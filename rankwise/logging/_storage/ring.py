"""Reads `rank<N>.calls`, the ring buffer of a rank's finished calls, also while it is being written."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rankwise.logging._model.records import RECORD, Table
from rankwise.logging._storage import format1
from rankwise.logging._storage.decoding import Damaged, Newer, State
from rankwise.logging._storage.format import HEADER, LATEST_AT, MAGIC, RING_AT, VERSION


@dataclass
class RingReader:
    most: int = 2**62
    """How many of each rank's latest calls to read."""
    remembers: bool = False
    """Whether to keep them, so that the next reading takes only those that are new."""
    _known: dict[Path, tuple[int, Table]] = field(default_factory=dict)

    def read(self, path: Path, state: State) -> tuple[Table, Table, int]:
        """The finished calls that `state` covers, the call that began last, and how many calls are lost."""
        if path.exists() and not path.is_file():
            raise Damaged("it is not a file")
        written, size = state.written, state.stored_record.itemsize
        seen, kept = self._known.get(path, (0, np.empty(0, RECORD)))
        with path.open("rb", buffering=0) as file:
            capacity, _, _ = _header(file.fileno(), state)
            first = max(written - min(capacity, self.most), seen if seen <= written else 0)
            slots, slot = max(os.fstat(file.fileno()).st_size - RING_AT, 0) // size, first % capacity
            parts, numbers = [], []
            for number, at, count in (
                (first, slot, min(written - first, capacity - slot)),
                (first + capacity - slot, 0, written - first - (capacity - slot)),
            ):
                if (count := min(count, slots - at)) > 0:
                    file.seek(RING_AT + at * size)
                    parts.append(np.fromfile(file, state.stored_record, count))
                    numbers.append(number + np.arange(len(parts[-1])))
            # Read again, the header covers whatever a running writer has replaced in the meantime.
            _, announced, head = _header(file.fileno(), state)
        oldest = min(max(first, announced - capacity), written)
        ring = parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, state.stored_record), *parts])
        ring = state.upgraded(
            ring if oldest == first or not parts else ring[np.concatenate(numbers) >= oldest]
        )
        sound = state.sound(ring) & (ring["end"] != 0)
        calls = ring if sound.all() else ring[sound]
        lost = written - oldest - len(calls)
        if self.remembers:
            calls = np.concatenate([kept, calls])[-min(capacity, self.most) :] if oldest == seen else calls
            self._known[path] = written, calls
        latest_at = format1.LATEST_AT if state.version == 1 else LATEST_AT
        return calls, state.upgraded(np.frombuffer(head, state.stored_record, 1, latest_at).copy()), lost


def _header(descriptor: int, state: State) -> tuple[int, int, bytes]:
    """The ring's capacity, how many records have been announced, and all that precedes the ring."""
    if len(head := os.pread(descriptor, RING_AT, 0)) < RING_AT:
        raise Damaged("it is cut short")
    magic, version, rank, capacity, announced = HEADER.unpack_from(head)
    if magic != MAGIC or rank != state.identity.rank or not capacity:
        raise Damaged("it is not this rank's log")
    if version > VERSION:
        raise Newer(version)
    return capacity, announced, head
