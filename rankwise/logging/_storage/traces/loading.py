"""Turns a file that nobody vouches for into a trace's events, within fixed limits of size and nesting."""

import contextlib
import gzip
import importlib
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
import webencodings

from rankwise.logging._storage.decoding import Damaged

MAX_BYTES = 2 * 2**30
MAX_PACKING = 500  # real traces shrink 10 to 30 times
MAX_OBJECTS = 20_000_000
MAX_DEPTH = 100

_CHUNK, _HEAD, _SMALL = 2**20, 4 * 2**20, 64 * 2**20
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_ADVICE = "Profile fewer steps, or without with_stack"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_NO_VALUE = re.compile(rb'":\s*(?:N/A|-?inf|-?nan|NaN|-?Infinity)?(?=\s*(?:,\s*"|\}))')
_WITHOUT_CONTROLS = bytes.maketrans(bytes(range(32)), b" " * 32)


class NotATrace(Damaged):
    pass


class Event(msgspec.Struct, gc=False):
    """Times are microseconds. `args` stay unparsed, since they are most of the file and few are needed."""

    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    args: msgspec.Raw = msgspec.Raw()


class Listing(msgspec.Struct):
    pg_name: str | int = ""
    pg_desc: str | None = None
    ranks: list[int] | None = None


class Distributed(msgspec.Struct):
    rank: int | None = None
    world_size: int = 1
    backend: str | None = None
    pg_config: list[Listing] | dict[str, Listing] = []


class Properties(msgspec.Struct, rename="camel"):
    name: str = ""
    compute_major: int | None = None


class Document(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    distributed_info: Distributed | None = None
    device_properties: list[Properties] | None = None
    base_time_nanoseconds: int = 0
    host: str = msgspec.field(default="", name="host_name")
    rankwise_steps: tuple[int, int] | None = None
    """The first and the last step, in a profile that `RANKWISE_PROFILE_STEPS` took."""


_decode = msgspec.json.Decoder(Document, strict=False).decode


def load(path: Path) -> Document:
    """Raises `Damaged`, or OSError."""
    data = _read(path)
    try:
        try:
            return _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            if isinstance(error, msgspec.ValidationError) or _is_cut_short(error):
                raise
            return _decode(_repaired(data))
    except msgspec.ValidationError as error:
        raise NotATrace(f"it is not laid out as a trace of torch.profiler ({str(error)[:200]})") from None
    except RecursionError:
        raise Damaged(f"it is nested more than {MAX_DEPTH} levels deep") from None
    except msgspec.DecodeError as error:
        raise Damaged("it is cut short" if _is_cut_short(error) else f"it is damaged ({error})") from None


def _is_cut_short(error: Exception) -> bool:
    return "truncated" in str(error)


def _repaired(data: bytearray) -> bytes:
    """Kineto writes names without escaping them, and numbers as C prints them. An editor may add a BOM."""
    text: str = webencodings.decode(bytes(data), "utf-8")[0]
    return _NO_VALUE.sub(b'":null', text.encode().translate(_WITHOUT_CONTROLS))


def _read(path: Path) -> bytearray:
    with path.open("rb") as packed, _unpacked(packed) as file:
        size = os.fstat(packed.fileno()).st_size
        data = bytearray(file.read(_HEAD))
        if b'"traceEvents"' not in data.replace(b"\0", b""):  # which also finds it in UTF-16
            raise NotATrace(_what_else(data))
        if max(size, _stated_size(packed, size)) > MAX_BYTES:
            raise _too_large()
        structure = _Structure()
        structure.check(bytes(data))
        while chunk := file.read(_CHUNK):
            data += chunk
            if len(data) > MAX_BYTES:
                raise _too_large()
            if len(data) > max(size * MAX_PACKING, _SMALL):
                raise Damaged(f"it unpacks to more than {MAX_PACKING} times its size, which no trace does")
            structure.check(chunk)
    return data


def _what_else(head: bytearray) -> str:
    if not head.strip():
        return "it is empty"
    if b'"schemaVersion"' in head[:64] and not head.rstrip().endswith(b"}"):
        return "it is cut short"
    return "it has no traceEvents, so it is not a trace of torch.profiler"


def _too_large() -> Damaged:
    return Damaged(f"it holds more than the limit of {MAX_BYTES // 2**30} GB. {_ADVICE}")


def _stated_size(packed: IO[bytes], size: int) -> int:
    """gzip's last four bytes. They are noise in a file that is cut short, so only a likely figure counts."""
    if os.pread(packed.fileno(), 2, 0) != _GZIP:
        return 0
    stated = int.from_bytes(os.pread(packed.fileno(), 4, max(size - 4, 0)), "little")
    return stated if stated <= size * 40 else 0


@contextlib.contextmanager
def _unpacked(packed: IO[bytes]) -> Iterator[Any]:
    """By the file's first bytes, since browsers unpack a download and keep its name."""
    magic, errors = os.pread(packed.fileno(), 4, 0), [zlib.error, gzip.BadGzipFile]
    library: Any = gzip if magic.startswith(_GZIP) else None
    if magic == _ZSTD:
        errors.append((library := _zstd()).ZstdError)
    try:
        with library.open(packed, "rb") if library else contextlib.nullcontext(packed) as file:
            yield file
    except EOFError:
        raise Damaged("it is cut short") from None
    except tuple(errors) as error:
        raise Damaged(f"it cannot be unpacked ({error})") from None


def _zstd() -> Any:
    for name in ("compression.zstd", "pyzstd", "zstandard"):
        with contextlib.suppress(ImportError):
            return importlib.import_module(name)
    raise Damaged("it is packed with zstd. Run `pip install zstandard`, or unpack it")


class _Structure:
    """Counts objects and nesting as the chunks arrive, so that nothing is built from a file past a limit."""

    def __init__(self) -> None:
        self._depth = self._objects = self._quotes = 0
        self._escape = b""

    def check(self, chunk: bytes) -> None:
        if self._escape or b"\\" in chunk:
            chunk = (self._escape + chunk).replace(b"\\\\", b"").replace(b'\\"', b"")
            self._escape = b"\\" * chunk.endswith(b"\\")
        marks = np.frombuffer(chunk.translate(None, _NOT_STRUCTURE).replace(b'""', b""), np.uint8)
        is_quote = marks == ord('"')
        is_text = (np.cumsum(is_quote, dtype=np.uint8) + self._quotes) % 2 == 1
        brackets = marks[~(is_quote | is_text)]
        opens = (brackets == ord("[")) | (brackets == ord("{"))
        depths = self._depth + np.cumsum(np.where(opens, 1, -1))
        self._quotes = (self._quotes + int(is_quote.sum())) % 2
        self._depth = int(depths[-1]) if len(depths) else self._depth
        self._objects += int(np.count_nonzero(brackets == ord("{")))
        if depths.max(initial=0) > MAX_DEPTH:
            raise Damaged(f"it is nested more than {MAX_DEPTH} levels deep")
        if self._objects > MAX_OBJECTS:
            raise Damaged(f"it holds more than the limit of {MAX_OBJECTS:,} JSON objects. {_ADVICE}")
