"""Random permutations that are computed at the places asked for, and never stored."""

from __future__ import annotations

import hashlib

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Keys = NDArray[np.uint64]

_STEP = 0x9E3779B97F4A7C15  # The constants are SplitMix64's.
_FIRST, _SECOND = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_HALF = np.uint64(32)


def key(*parts: object) -> Keys:
    """One 64-bit key, shape (1,), that is the same on every machine and unrelated to any other parts' key."""
    return np.frombuffer(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "<u8")


def subkeys(keys: Keys, numbers: Ints | Keys) -> Keys:
    """An unrelated key for each number."""
    x = numbers.astype(np.uint64)
    x *= np.uint64(_STEP)
    x += keys
    x ^= x >> np.uint64(30)
    x *= _FIRST
    x ^= x >> np.uint64(27)
    x *= _SECOND
    return x


def permute(places: Ints, sizes: int | Ints, keys: Keys) -> Ints:
    """What stands at each place in a random order of range(size). `sizes` and `keys` are one for all, or one each.

    A Feistel network shuffles a grid that just covers the size; what lands beyond the size goes through it again.
    """
    if isinstance(sizes, int) and sizes <= 1 << 14:  # Sorting so few random numbers is quicker, and exactly uniform.
        return np.argsort(subkeys(keys, np.arange(sizes)))[places].astype(np.int64)
    # A round mixes less on a small grid. The count must not depend on which places are asked for together.
    rounds = 8 if isinstance(sizes, int) else 32
    size = np.atleast_1d(sizes).astype(np.uint64)
    # An even side lets the network reach odd permutations too, and a side under 4 mixes too slowly.
    height = np.maximum(np.ceil(np.sqrt(size) / 2) * 2, 4).astype(np.uint64)
    width = np.maximum((size + height - np.uint64(1)) // height, np.uint64(4))
    values = places.astype(np.uint64)
    result = np.empty(len(values), np.int64)
    todo = np.arange(len(values))
    while len(todo):
        row, column = np.divmod(values, width)
        for number in range(rounds):
            noise = subkeys(keys + np.uint64((number << 32) * _STEP % 2**64), column)
            row += (noise >> _HALF) * height >> _HALF
            # Modulo without a division: the difference of unsigned numbers wraps to a huge one where it is negative.
            row, column = column, np.minimum(row, row - height)
            height, width = width, height
        values = row * width + column
        result[todo] = values
        again = values >= size
        todo = todo[again]
        values = values[again]
        size, height, width, keys = (x[again] if len(x) > 1 else x for x in (size, height, width, keys))
    return result
