"""A dataset's lists, taken apart into fields of plain values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from featcache.job.insides.datasets import Column, Insides, leaves_of

Series = list[list[object]]  # for some rows, the plain values in one field
_FIELDS = 16  # of an entry that is taken apart


def lists_of(insides: Insides) -> list[Column]:
    """A list with a gap may be a memo, which one process has filled."""
    return [column for column in insides.columns if not any(entry is None for entry in column.entries)]


def series_of(entries: list[Any]) -> list[Series]:
    """A list of (file, label) pairs counts as two lists, since another dataset may have the files alone."""
    rows = [list(entry.values()) if isinstance(entry, Mapping) else entry for entry in entries]
    widths = {len(row) if isinstance(row, (list, tuple)) else 0 for row in rows}
    if len(widths) == 1 and 0 < min(widths) <= _FIELDS:
        return [as_series(list(field)) for field in zip(*rows)]
    return [as_series(entries)]


def as_series(entries: Sequence[object]) -> Series:
    return [list(leaves_of(entry)) for entry in entries]


def may_select(series: Series, length: int) -> bool:
    """Names and indices may, as those of a shuffle or a resampling do. A few classes and measured values cannot."""
    leaves = [leaf for entry in series for leaf in entry]
    has_indices = any(type(leaf) is int and 4 * abs(leaf) >= length for leaf in leaves)
    return has_indices or 4 * len({leaf for leaf in leaves if isinstance(leaf, (str, bytes))}) > len(series)
