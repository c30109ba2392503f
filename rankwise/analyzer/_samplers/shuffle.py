"""Seeded permutations whose entries are computed on demand, so that shuffling takes no memory.

They use no random number generator, so a checkpoint resumes alike on every version of numpy and torch.
"""

import hashlib

import numpy as np

from rankwise.analyzer._model.arrays import Array

_ROUNDS = 8


def key_of(*parts: int | str) -> int:
    """A 64-bit key that depends on every part."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def permute(places: Array, size: Array | int, key: int, stream: Array | int = 0) -> Array:
    """What a shuffle of `range(size)` has at these places. Each key and stream gives another shuffle.

    `size` and `stream` may be given for each place. The shuffle is a Feistel network on a square that holds
    `size` cells. A result beyond `size` goes through the network again, which keeps it one-to-one.
    """
    result = places.astype(np.uint64)
    sizes, streams = (np.broadcast_to(each, result.shape).astype(np.uint64) for each in (size, stream))
    sides = np.ceil(np.sqrt(sizes)).astype(np.uint64)
    keys = _mix(streams ^ np.uint64(key))
    pending = np.arange(len(result))
    while len(pending):
        side, own = sides[pending], keys[pending]
        left, right = np.divmod(result[pending], side)
        for number in range(_ROUNDS):
            noise = _mix(own + right + np.uint64(number << 32)) >> np.uint64(1)
            left, right = right, (left + noise) % side
        result[pending] = left * side + right
        pending = pending[result[pending] >= sizes[pending]]
    return result.astype(np.int64)


def _mix(words: Array) -> Array:
    """The finalizer of SplitMix64."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    words ^= words >> np.uint64(31)
    return words
