"""Arrays of unlike shapes, copied into one padded array, and the mask of their data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Union

import numpy as np
from numpy.typing import NDArray

from featcache.format.chunks.chunk_file import view_of

Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]

LONG_RUN = 2048  # bytes of a padded run, from which a call for each costs less than copying them all twice
_LONG_ROW = 16 << 10  # Below this many bytes, writing a row twice costs less than a second call for its padding.
_SHORT_MASK = 256  # below this length, rows are looked up in a table


class Extents(NamedTuple):
    """The shapes of a batch's arrays for one field, by axis."""

    lengths: Ints  # (rank, samples)
    shortest: list[int]
    longest: list[int]

    @classmethod
    def of(cls, arrays: Sequence[NDArray[Any]]) -> Extents:
        """They have one rank."""
        lengths = list(zip(*[array.shape for array in arrays]))
        return cls(np.array(lengths, np.int64), list(map(min, lengths)), list(map(max, lengths)))

    @property
    def varying(self) -> list[int]:
        _, shortest, longest = self
        return [] if shortest == longest else [axis for axis, least in enumerate(shortest) if least != longest[axis]]


class LeafArrays:
    """Each sample's array for one field. All lie in `data`, which goes on for `LONG_RUN` bytes after the last."""

    __slots__ = ("data", "dtype", "extents", "starts")

    def __init__(self, data: Bytes, dtype: np.dtype[Any], extents: Extents, starts: Ints) -> None:
        self.data = data
        self.dtype = dtype
        self.extents = extents
        self.starts = starts

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        for shape, start in zip(self.extents.lengths.T.tolist(), self.starts.tolist()):
            yield np.ndarray(shape, self.dtype, self.data, start)


Arrays = Union[list[NDArray[Any]], LeafArrays]


@lru_cache(1024)
def _void(width: int) -> np.dtype[np.void]:
    return np.dtype(f"V{width}")


def items_of(data: Bytes, width: int) -> NDArray[np.void]:
    """Overlapping items of `width` bytes, of which one begins at every byte. One index then gathers many runs."""
    return np.ndarray(len(data) - width + 1, _void(width), data, 0, (1,))


def pad_into(out: NDArray[Any], arrays: Arrays, varying: list[int], filler: float) -> None:
    """Put each array at the start of its row of a contiguous (samples, *longest), and `filler` in the rest."""
    if not out.size:
        return
    if isinstance(arrays, LeafArrays) and len(varying) < 2:
        _copy_runs(out, arrays, varying, filler)
    elif not varying:
        for place, array in enumerate(arrays):
            out[place] = array
    elif varying == [0] and out[0].nbytes >= _LONG_ROW:
        for row, array in zip(out, arrays):
            row[: len(array)] = array
            row[len(array) :] = filler
    else:
        _fill(out, filler)
        if varying == [0]:
            for place, array in enumerate(arrays):
                out[place, : len(array)] = array
        else:
            for row, array in zip(out, arrays):
                row[tuple(map(slice, array.shape))] = array


def _fill(out: NDArray[Any], filler: float) -> None:
    if filler:
        out.fill(filler)
    else:
        out.view(np.uint8).fill(0)  # Bytes are filled by memset.


def _copy_runs(out: NDArray[Any], arrays: LeafArrays, varying: list[int], filler: float) -> None:
    """At most one axis varies. An array is a run of bytes for each index of the axes before it."""
    count, *shape = out.shape
    axis = varying[0] if varying else 0
    runs, longest = math.prod(shape[:axis]), shape[axis]
    width = out.nbytes // (count * runs)
    step = width // longest
    starts = arrays.starts
    if width < LONG_RUN and not varying:
        np.ndarray(count, _void(width), out)[:] = items_of(arrays.data, width)[starts]
        return
    lengths = arrays.extents.lengths[axis]
    if runs > 1:
        lengths = lengths.repeat(runs)
        starts = starts.repeat(runs)
        starts += lengths * _run_offsets(count, runs, step)
    if width < LONG_RUN:
        found = items_of(arrays.data, width)[starts]
        _fill(out, filler)
        item = _void(step)
        np.copyto(np.ndarray(len(starts) * longest, item, out), found.view(item), where=_mask(lengths, longest).ravel())
        return
    blank = np.array(filler, out.dtype).tobytes() if filler else bytes(out.itemsize)
    source, target = view_of(arrays.data), out.data.cast("B")
    padding = memoryview(blank * (width // out.itemsize))
    for at, start, size in zip(range(0, len(target), width), starts.tolist(), (lengths * step).tolist()):
        target[at : at + size] = source[start : start + size]
        target[at + size : at + width] = padding[size:]


@lru_cache(64)
def _run_offsets(count: int, runs: int, step: int) -> Ints:
    """Where each run would begin in its array, if the varying axis had the length 1."""
    return np.tile(np.arange(0, runs * step, step, dtype=np.int64), count)


@lru_cache(256)
def _ramps(longest: int) -> NDArray[np.bool_]:
    """Row n begins with n times True."""
    return np.tri(longest + 1, longest, -1, np.bool_)


def _mask(lengths: Ints, longest: int, out: NDArray[np.bool_] | None = None) -> NDArray[np.bool_]:
    """Shape (n, longest): True up to each length."""
    if longest < _SHORT_MASK:
        return _ramps(longest).take(lengths, 0, out, "clip")
    mask: NDArray[np.bool_] = np.less(np.arange(longest, dtype=np.uint32), lengths.astype(np.uint32)[:, None], out)
    return mask


def mask_into(out: NDArray[np.bool_], extents: Extents, axes: list[int]) -> None:
    """Make a (samples, *longest over these axes) True where the arrays have data."""
    if len(axes) == 1:
        _mask(extents.lengths[axes[0]], out.shape[1], out)
        return
    all_full = all(extents.shortest[axis] == extents.longest[axis] for axis in axes)
    out[...] = all_full
    if not all_full:
        for place, shape in enumerate(extents.lengths[axes].T.tolist()):
            out[place][tuple(map(slice, shape))] = True
