"""The bytes of a `.bin`/`.idx` pair, which the reader and the writer share."""

import struct
from dataclasses import dataclass

import numpy as np

from rankwise._errors import InputError
from rankwise.analyzer._model.arrays import DType

VERSION = 1
SIZE, POINTER = np.dtype("<i4"), np.dtype("<i8")
MAX_ROW = 2**31 - 1

_HEADER = struct.Struct("<9sQBQQ")
HEADER_BYTES = _HEADER.size

# Floats have a magic and codes of their own, so a reader of the integer form stops at either.
_FORMS = {
    b"MMIDIDX\0\0": {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<u2", 7: "<u4", 8: "<u8"},
    b"RWFLOAT\0\0": {32: "<f4", 64: "<f8"},
}
_CODES = {np.dtype(name): (magic, code) for magic, form in _FORMS.items() for code, name in form.items()}


@dataclass(frozen=True)
class Header:
    """The head of an `.idx` file, and where the three arrays after it lie."""

    dtype: DType
    rows: int
    documents: int

    @property
    def pointers_at(self) -> int:
        return HEADER_BYTES + self.rows * SIZE.itemsize

    @property
    def documents_at(self) -> int:
        return self.pointers_at + self.rows * POINTER.itemsize

    @property
    def file_bytes(self) -> int:
        return self.documents_at + self.documents * POINTER.itemsize

    def pack(self) -> bytes:
        magic, code = _CODES[self.dtype]
        return _HEADER.pack(magic, VERSION, code, self.rows, self.documents)

    @classmethod
    def unpack(cls, head: bytes, path: str) -> "Header":
        if not any(magic.startswith(head[: len(magic)]) for magic in _FORMS):
            raise InputError(f"{path} is not the index of an indexed dataset: it begins with {head[:9]!r}.")
        if len(head) < HEADER_BYTES:
            raise InputError(
                f"{path} is truncated: it has {len(head)} bytes, and the header alone takes {HEADER_BYTES}. "
                "Copy it again, or run the analyzer again."
            )
        magic, version, code, rows, documents = _HEADER.unpack(head)
        if version != VERSION:
            raise InputError(f"{path} has format version {version}, and this release reads only {VERSION}.")
        if code not in _FORMS[magic]:
            raise InputError(f"{path} has the unknown dtype code {code}: another program wrote it.")
        return cls(np.dtype(_FORMS[magic][code]), rows, documents)
