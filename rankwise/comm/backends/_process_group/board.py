"""A table in shared memory on which each rank says what it has passed to a call, for its peers to compare.

Nobody waits for an entry. One that is absent, or has been overwritten, leaves that call unchecked.
"""

_SLOTS = 256
_VALUE_BITS = 23  # beside a key of 40, so that an entry is one word and is written at once

BYTES_PER_RANK = 8 * _SLOTS


class Board:
    """Keys and values are results of `signature`."""

    def __init__(self, memory: memoryview, rank: int) -> None:
        self._words, self._rank = memory.cast("q"), rank

    def post(self, key: int, value: int) -> None:
        self._words[self._rank * _SLOTS + key % _SLOTS] = _entry(key, value)

    def withdraw(self, key: int) -> None:
        self._words[self._rank * _SLOTS + key % _SLOTS] = 0

    def differs(self, peer: int, key: int, value: int) -> bool:
        """Whether `peer` has posted another value under `key`."""
        found = self._words[peer * _SLOTS + key % _SLOTS]
        return found >> _VALUE_BITS == key and found != _entry(key, value)


def _entry(key: int, value: int) -> int:
    return key << _VALUE_BITS | value % (1 << _VALUE_BITS)
