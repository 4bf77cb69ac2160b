"""The rows of a view: a range where they are regular, and else one array."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Union

import numpy as np
from numpy.typing import NDArray

from featcache.dataset.shared import Shared, spawning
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
    low, high = places.item(places.argmin()), places.item(places.argmax())  # several times as quick as min and max
    count = len(rows)
    if low < -count or high >= count:
        raise out_of_range(low if low < -count else high, count)
    places = places.astype(np.int64, copy=False)
    if low < 0:
        places = places % count
    if not isinstance(rows, range):
        return rows[places].astype(np.int64)
    return places + rows.start if rows.step == 1 else places * rows.step + rows.start


def in_order(samples: Iterable[object]) -> Any:
    """What `subset` is given, as a list or an array."""
    if isinstance(samples, str):
        return [samples]
    if isinstance(samples, (set, frozenset)) and all(isinstance(sample, str) for sample in samples):
        return sorted(samples)  # its own order differs in every process, and all ranks must make the same view
    return np.asarray(samples) if hasattr(samples, "__array__") else list(samples)


def _is_missing(value: object) -> bool:
    if isinstance(value, (float, np.floating)):
        return bool(np.isnan(value))
    return value is None or value is getattr(sys.modules.get("pandas"), "NA", None)


def is_mask(values: Iterable[object]) -> bool:
    """Whether the first value that is not missing is a boolean."""
    first = next((value for value in values if not _is_missing(value)), None)
    return isinstance(first, (bool, np.bool_))


def as_mask(flags: Sequence[object] | NDArray[Any]) -> NDArray[np.bool_]:
    """A missing value is False. pandas spells it as NaN, which as a bool would be True, or as NA, which has no bool."""
    values = np.asarray(flags)
    if values.dtype == object:
        return np.array([not _is_missing(value) and bool(value) for value in values], bool)
    mask: NDArray[np.bool_] = values.astype(bool) & (values == values)
    return mask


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
    rows = np.cumsum(columns["steps"])
    return compact(rows) if rows.min(initial=0) >= 0 else rows


class RowMap:
    """For each row of a cache, a row of something else, or -1."""

    def __init__(self, rows: Union[Rows, bytes]) -> None:
        self._rows = load(rows)
        self.is_regular = isinstance(self._rows, range)  # and so has no -1

    def __reduce__(self) -> tuple[object, ...]:
        return RowMap, (self._shared if spawning() else dump(self._rows),)

    @cached_property
    def _shared(self) -> range | Shared:
        return self._rows if isinstance(self._rows, range) else Shared(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        own = self._rows
        return rows * own.step + own.start if isinstance(own, range) else own[rows].astype(np.int64)

    def item(self, row: int) -> int:
        return int(self._rows[row])

    def between(self, start: int, end: int) -> RowMap:
        return RowMap(self._rows[start:end])

    @cached_property
    def digest(self) -> str:
        rows = self._rows
        return document.digest([rows.start, rows.step, len(rows)] if isinstance(rows, range) else as_array(rows))
