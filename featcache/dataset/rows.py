"""The rows of a view: a range where they are regular, and else one array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Union

import numpy as np
from numpy.typing import NDArray

from featcache.errors import UsageError
from featcache.format import document

Rows = Union[range, NDArray[Any]]


def as_array(rows: Rows) -> NDArray[np.int64]:
    if isinstance(rows, range):
        return np.arange(rows.start, rows.stop, rows.step, dtype=np.int64)
    return rows.astype(np.int64, copy=False)


def compact(rows: NDArray[Any]) -> NDArray[Any]:
    return rows.astype(np.uint32) if rows.max(initial=0) < 1 << 32 else rows


def pick(rows: Rows, indices: Sequence[object] | NDArray[Any]) -> NDArray[np.int64]:
    """The rows at some indices, which may be negative."""
    places = as_array(indices) if isinstance(indices, range) else np.asarray(indices)
    if places.ndim != 1 or (places.size and places.dtype.kind not in "iu"):
        raise UsageError(f"Indices must be a flat list of integers; got {places.dtype} of shape {places.shape}.")
    if not places.size:
        return np.zeros(0, np.int64)
    low, high = int(places.min()), int(places.max())
    count = len(rows)
    if low < -count or high >= count:
        raise out_of_range(low if low < -count else high, count)
    places = places.astype(np.int64, copy=False)
    if low < 0:
        places = places % count
    return places * rows.step + rows.start if isinstance(rows, range) else rows[places].astype(np.int64)


def lies_within(indices: range, count: int) -> bool:
    """Whether all are from 0 to `count` - 1, so that a slice can stand for them."""
    return not indices or (0 <= indices[0] < count and 0 <= indices[-1] < count)


def out_of_range(index: int, count: int) -> IndexError:
    return IndexError(f"Index {index} is out of range for a Dataset of {count:,} samples.")


def dump(rows: Rows) -> Union[range, bytes]:
    """For a pickle that must stand alone. Steps compress far better than rows."""
    return rows if isinstance(rows, range) else document.dump({}, {"steps": np.diff(as_array(rows), prepend=0)})


def load(data: Union[Rows, bytes]) -> Rows:
    if not isinstance(data, bytes):
        return data
    _, columns = document.load(data, {}, dict)
    return compact(np.cumsum(columns["steps"]))
