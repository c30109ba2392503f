"""Turns a dump's bytes, a pickle or JSON, into plain data, within limits of time and memory.

Refusing classes keeps a pickle from running code, but not from asking for gigabytes with one opcode, or from
nesting tuples whose hash overflows the stack or takes years. So its opcodes are checked first.
"""

import functools
import io
import json
import pickle
import re
from typing import Any

from rankwise.logging._storage.decoding import Damaged

MAX_BYTES = 64 * 2**20
MAX_DEPTH = 100
_TRACE_KEYS = re.compile(
    rb'"(schemaVersion|traceEvents|deviceProperties|distributedInfo|baseTime|displayTime)'
)
_MAX_CONTAINERS = 3_000_000
_CUT_SHORT = "it is cut short or damaged"
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"

_FRAME, _LONG_STRING, _STOP, _TUPLES = 0x95, ord("X"), ord("."), b"\x85\x86\x87t"
_CLOSERS = bytes(byte in b"aesu" for byte in range(256))


def looks_like_a_dump(head: bytes) -> bool:
    return head.lstrip().startswith((b"{", b"\x80")) and not _TRACE_KEYS.search(head)


def load(data: bytes) -> Any:
    if not looks_like_a_dump(data[:64]):
        raise Damaged("it is not a flight recorder dump" if data else "it is empty")
    is_pickle = data.startswith(b"\x80")
    if sum(map(data.count, (b"]", b"}") if is_pickle else (b"[", b"{"))) > _MAX_CONTAINERS:
        raise Damaged(f"it holds more than {_MAX_CONTAINERS:,} lists and dicts")
    try:
        return _unpickle(data) if is_pickle else json.loads(data)
    except RecursionError:
        raise Damaged(_TOO_DEEP) from None
    except (pickle.UnpicklingError, ValueError, TypeError, LookupError, AttributeError, EOFError):
        raise Damaged(_CUT_SHORT) from None


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise Damaged("it names Python code, which no dump does")

    def persistent_load(self, made: tuple[Any, ...]) -> Any:
        if len(made) > MAX_DEPTH or tuple in map(type, made):
            raise Damaged("it has nested or long tuples, which no dump does")
        return made


def _unpickle(data: bytes) -> Any:
    """Each tuple passes through `persistent_load` as it is made. Frames only aid reading, and are dropped."""
    if b"\1" * MAX_DEPTH in data.translate(_CLOSERS):
        raise Damaged(_TOO_DEEP)
    checked, at, skip_plain, tuples = bytearray(), 0, _plain_opcodes().match, 0
    while (end := skip_plain(data, at).end()) < len(data):  # type: ignore[union-attr]
        opcode = data[end]
        if opcode in _TUPLES and (tuples := tuples + 1) < _MAX_CONTAINERS // 4:
            checked += data[at : (at := end + 1)] + pickle.BINPERSID
            continue
        checked += data[at:end]
        if opcode == _STOP:
            # Given a file that it cannot peek into, the unpickler calls `read` for each opcode.
            return _Unpickler(io.BufferedReader(io.BytesIO(checked + pickle.STOP), 2**20)).load()
        if opcode == _FRAME:
            at = end + 9
        elif opcode == _LONG_STRING:
            checked += data[end : (at := end + 5 + int.from_bytes(data[end + 1 : end + 5], "little"))]
        elif end > at:
            at = end
        elif opcode in pickle.GLOBAL + pickle.STACK_GLOBAL:
            raise Damaged("it names Python code, which no dump does")
        else:
            break
        at = min(at, len(data))
    raise Damaged(_CUT_SHORT)


@functools.cache
def _plain_opcodes() -> re.Pattern[bytes]:
    """A run of opcodes that make numbers, short strings, lists and dicts, or use the start of the memo."""

    def counted(most: int, padding: bytes = b"") -> bytes:
        return b"(?:%s)" % b"|".join(rb"\x%02x%s.{%d}" % (size, padding, size) for size in range(most + 1))

    opcodes = (
        rb"h.", rb"[\]}()Naesu\x88\x89\x94]", rb"[Kq\x80].", rb"M..", rb"[jr]..[\x00-\x3f]\x00", rb"J....",
        rb"G.{8}", rb"\x8a" + counted(8), rb"X" + counted(255, rb"\x00\x00\x00"), rb"\x8c" + counted(255),
    )  # fmt: skip
    return re.compile(b"(?:%s){0,4096}" % b"|".join(opcodes), re.DOTALL)
