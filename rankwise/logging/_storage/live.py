"""`rank<N>.live`: a running rank's state, kept up to date without creating or renaming a file.

The state is a base and the fields that have changed since. Each is written to a free part of the file,
and the header then points at it. So a process that dies at any moment leaves a whole state behind.
"""

import contextlib
import json
import os
import struct
import time
import weakref
import zlib
from pathlib import Path
from typing import Any, NamedTuple

MAGIC = b"RWLIVE\0\0"
_HEADER = struct.Struct("<8s3q6I")  # the magic, the heartbeat, and the places of the base and the changes
EXITED_AT = 10**9
"""The time that a rank gives the file if its job ends well and it cannot write that."""
_SMALL_BYTES = 300
_READ_ATTEMPTS = 4
_SLOW_FIELDS = {"profile", "memory"}


class Heartbeat(NamedTuple):
    """What can be learnt of a rank from the header alone. Times are nanoseconds since 1970."""

    written_at: int
    progress_at: int
    """When `progress` last grew."""
    progress: int
    """How many calls and steps have finished."""


class _Place(NamedTuple):
    offset: int
    length: int
    checksum: int


class LiveFile:
    def __init__(self, path: Path, base_seconds: float, is_local: bool) -> None:
        """The slow fields are written only with a base, and so at most every `base_seconds`."""
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._base_seconds, self._is_local = base_seconds, is_local
        self._base: dict[str, str] = {}
        self._previous: dict[str, str] = {}
        self._places = [_Place(_HEADER.size, 0, 0)] * 2
        self._base_at, self._heartbeat = 0.0, Heartbeat(0, time.time_ns(), 0)

    def write(self, state: dict[str, Any], progress: int) -> None:
        fields = {key: json.dumps(value, separators=(",", ":")) for key, value in state.items()}
        changes = {key: text for key, text in fields.items() if text != self._base.get(key)}
        fresh = {key: text for key, text in fields.items() if text != self._previous.get(key)}
        is_quiet, base_age = _size(fresh) < _SMALL_BYTES, time.monotonic() - self._base_at
        is_due = not _SLOW_FIELDS.isdisjoint(changes) and base_age >= self._base_seconds
        places = self._places
        # A rank that has gone quiet writes one more base, and after that only the time.
        if not self._base or is_due or (is_quiet and _size(changes) >= _SMALL_BYTES):
            base = self._put(fields, places)
            places, base_fields = [base, self._put({}, [*places, base])], fields
        else:
            changes = {key: text for key, text in changes.items() if key not in _SLOW_FIELDS}
            places, base_fields = [places[0], self._put(changes, places)], self._base
        old, now = self._heartbeat, time.time_ns()
        beat = Heartbeat(now, now if progress != old.progress else old.progress_at, progress)
        self._publish()
        write_all(self._descriptor, _HEADER.pack(MAGIC, *beat, *places[0], *places[1]), 0)
        self._base_at = self._base_at if base_fields is self._base else time.monotonic()
        self._places, self._base, self._previous, self._heartbeat = places, base_fields, fields, beat
        self._publish()

    def touch(self, *, has_exited: bool = False) -> None:
        """Give a sign without writing. This works on a full disk and beyond a quota."""
        with contextlib.suppress(OSError):
            os.utime(self._descriptor, (0, EXITED_AT // 10**9) if has_exited else None)

    def _put(self, fields: dict[str, str], taken: list[_Place]) -> _Place:
        text = ",".join(f'"{key}":{value}' for key, value in fields.items())
        data, offset = zlib.compress(f"{{{text}}}".encode(), 1), _HEADER.size
        for place in sorted(taken):
            if offset + len(data) > place.offset:
                offset = max(offset, place.offset + place.length)
        write_all(self._descriptor, data, offset)
        return _Place(offset, len(data), zlib.crc32(data))

    def _publish(self) -> None:
        """NFS shows writes to other hosts only once a descriptor is closed."""
        if not self._is_local:
            os.close(os.dup(self._descriptor))


def _size(fields: dict[str, str]) -> int:
    return sum(map(len, fields.values()))


def write_all(descriptor: int, data: bytes, offset: int) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.pwrite(descriptor, rest, offset + len(data) - len(rest)) :]


def read_heartbeat(path: str) -> tuple[Heartbeat | None, int]:
    """The header, if it is one, and when the file was last written or touched; 0 if there is no file."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            header, touched_at = os.read(descriptor, _HEADER.size), os.fstat(descriptor).st_mtime_ns
        finally:
            os.close(descriptor)
    except OSError:
        return None, 0
    is_whole = len(header) == _HEADER.size and header.startswith(MAGIC)
    return Heartbeat(*_HEADER.unpack(header)[1:4]) if is_whole else None, touched_at


def read_state(path: Path, max_bytes: int) -> dict[str, Any] | None:
    """None if the writer has yet to finish its first state. Raises ValueError if the file is damaged."""
    for attempt in range(_READ_ATTEMPTS):  # the writer may reuse a place between two reads
        time.sleep(0.01 * attempt)
        with path.open("rb", buffering=0) as file:
            if not (header := file.read(_HEADER.size)).strip(b"\0"):
                return None
            if len(header) < _HEADER.size or not header.startswith(MAGIC):
                break
            numbers = _HEADER.unpack(header)[4:]
            places = _Place(*numbers[:3]), _Place(*numbers[3:])
            parts = [os.pread(file.fileno(), min(place.length, max_bytes), place.offset) for place in places]
        if all(zlib.crc32(part) == place.checksum for part, place in zip(parts, places, strict=True)):
            try:
                base, changes = (
                    json.loads(zlib.decompressobj().decompress(part, max_bytes)) for part in parts
                )
                return {**base, **changes}
            except (zlib.error, TypeError, RecursionError):
                break
    raise ValueError("it is cut short or damaged")
