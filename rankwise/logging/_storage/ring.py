"""Reads `rank<N>.calls`, the ring buffer of a rank's finished calls, also while it is being written."""

import bisect
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rankwise.logging._model.records import RECORD, Table
from rankwise.logging._storage import older
from rankwise.logging._storage.decoding import Damaged, State
from rankwise.logging._storage.format import HEADER, MAGIC, checksums, seed_of, slot_size
from rankwise.logging._storage.shares import share_of_calls


@dataclass
class RingReader:
    most: int | None = None
    """How many of each rank's latest calls to read. By default, its share of the job's."""
    remembers: bool = False
    """Whether to keep them, so that the next reading takes only those that are new."""
    cut_to: int = 0
    """How many it took from a ring that has more, if there was one."""
    _known: dict[Path, tuple[int, Table]] = field(default_factory=dict)

    def read(self, path: Path, state: State, step: int | None = None) -> tuple[Table, Table | None, int]:
        """The finished calls that `state` covers, the call that began last, and how many calls are lost.

        The second is all zeros if no call was noted, and None if it is damaged.
        Where only some calls are read, they are the last before `step`.
        """
        if path.exists() and not path.is_file():
            raise Damaged("it is not a file")
        written, record, is_checked = state.written, state.stored_record, state.version >= 3
        size = slot_size(record) if is_checked else record.itemsize
        ring_at = HEADER.size + size if is_checked else older.RING_AT
        seen, kept = self._known.get(path, (0, np.empty(0, RECORD)))
        with path.open("rb", buffering=0) as file:
            capacity, _, _ = _header(file.fileno(), ring_at, state)
            if (slots := (os.fstat(file.fileno()).st_size - ring_at) // size) > capacity:
                raise Damaged("it is longer than its header says")
            most = min(capacity, self.most or share_of_calls(state.identity.world_size))
            if most < min(written, capacity):
                self.cut_to = most
                if step is not None and "step" in state.columns.calls:

                    def step_of(number: int) -> int:
                        data = os.pread(file.fileno(), size, ring_at + number % capacity * size)
                        return int(np.frombuffer(data.ljust(size, b"\0"), record, 1)["step"][0])

                    written = _first_in(step, step_of, max(written - capacity, 0) + most, written)
            first = max(written - most, seen if seen <= written else 0)
            slot = first % capacity
            parts, counted = [np.empty((0, size // 4), "<u4")], [np.arange(0)]
            for number, at, count in (
                (first, slot, min(written - first, capacity - slot)),
                (first + capacity - slot, 0, written - first - (capacity - slot)),
            ):
                if (count := min(count, slots - at)) > 0:
                    file.seek(ring_at + at * size)
                    parts.append(np.fromfile(file, ("<u4", (size // 4,)), count))
                    counted.append(number + np.arange(len(parts[-1])))
            # Read again, the header covers whatever a running writer has replaced in the meantime.
            _, announced, head = _header(file.fileno(), ring_at, state)
        oldest = first if state.status == "exited" else min(max(first, announced - capacity), written)
        words, numbers = parts[1] if len(parts) == 2 else np.concatenate(parts), np.concatenate(counted)
        if is_checked:
            seed = seed_of(state.run, state.identity.rank)
            good = checksums(words[:, :-1], numbers, seed) == words[:, -1]
            latest = head[HEADER.size :][: record.itemsize]
            is_whole = zlib.crc32(latest, seed).to_bytes(4, "little") == head[-4:] or not any(latest)
        else:
            good, latest, is_whole = numbers >= oldest, head[older.LATEST_AT[state.version] :][:size], True
        calls = state.upgraded(words.view(np.uint8)[:, : record.itemsize].copy().view(record)[:, 0])
        good &= state.sound(calls) & (calls["end"] != 0)
        calls = calls if good.all() else calls[good]
        lost = written - oldest - int(np.count_nonzero(good & (numbers >= oldest)))
        if self.remembers:
            calls = np.concatenate([kept, calls])[-most:] if oldest == seen else calls
            self._known[path] = written, calls
        return calls, state.upgraded(np.frombuffer(latest, record).copy()) if is_whole else None, lost


def _first_in(step: int, step_of: Callable[[int], int], low: int, high: int) -> int:
    """The number of a step's first call. The search goes back from `high`, near which it usually is."""
    reach = 1
    while high - reach > low and step_of(high - reach) >= step:
        reach *= 2
    return bisect.bisect_left(range(high), step, max(high - reach, low), key=step_of)


def _header(descriptor: int, length: int, state: State) -> tuple[int, int, bytes]:
    """The ring's capacity, how many records have been announced, and all that precedes the ring."""
    if len(head := os.pread(descriptor, length, 0)) < length:
        raise Damaged("it is cut short")
    magic, version, rank, capacity, announced = HEADER.unpack_from(head)
    if (magic, version, rank) != (MAGIC, state.version, state.identity.rank) or not capacity:
        raise Damaged("it is damaged, or not this rank's log")
    return capacity, announced, head
