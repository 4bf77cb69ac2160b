"""Which rows a map-style dataset has, and in which order, whatever it makes of them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from featcache.format.provenance.row_order import NOT_FOUND, RowOrder
from featcache.job.describe.checksums import hashed
from featcache.job.describe.dataset_files import files_named, folders_among
from featcache.job.describe.datasets import Column, insides_of, leaves_of, length_of

Series = list[list[object]]  # for some rows, the plain values in one field
_FIELDS = 16  # of an entry that is taken apart
_DIGITS = 12  # of a digest, since a wide table has many


def order_of(dataset: object, first: int | None = None) -> RowOrder:
    """With `first`, as if it had only so many rows."""
    length = first or length_of(dataset)
    insides = insides_of(dataset, first)
    columns = _without_memos(insides.columns)
    lists = [column for column in columns if column.keys is None]
    selectors: set[str] = set()
    labels = [] if lists else [hashed(type(dataset).__name__)[:_DIGITS]]
    for column in columns:
        for digest, may_select in _digests(column, length):
            if may_select:
                selectors.add(digest)
            else:
                labels.append(digest)
    is_seen = any(_tells_rows_apart(_leaves(column.entries), length) for column in lists)
    folders = _folders(lists, folders_among(insides.texts), length)
    return RowOrder(length, is_seen, tuple(sorted(selectors)), tuple(sorted(labels)), tuple(sorted(folders)))


def changed_columns(dataset: object, earlier: RowOrder) -> list[str]:
    """The names of the values that are not as they were, in the rows that it had then."""
    known = {*earlier.selectors, *earlier.labels}
    return [
        column.name
        for column in _without_memos(insides_of(dataset, earlier.length).columns)
        if any(digest not in known for digest, _ in _digests(column, earlier.length))
    ]


def _without_memos(columns: list[Column]) -> list[Column]:
    """A list with a gap may be a memo, which one process has filled."""
    return [column for column in columns if column.keys or not any(entry is None for entry in column.entries)]


def _digests(column: Column, length: int) -> Iterator[tuple[str, bool]]:
    """One for each field, and whether that may decide which sample a row is."""
    if column.keys is not None:
        maps_indices = all(type(each) is int for each in (*column.keys, *column.entries))
        yield _digest(column, _leaves([*column.keys, *column.entries])), maps_indices
        return
    for series in _fields(column.entries):
        yield _digest(column, series), _may_select(series, length)


def _fields(entries: list[Any]) -> list[Series]:
    """A list of (file, label) pairs counts as two lists, since another dataset may have the files alone."""
    rows = [list(entry.values()) if isinstance(entry, Mapping) else entry for entry in entries]
    widths = {len(row) if isinstance(row, (list, tuple)) else 0 for row in rows}
    if len(widths) == 1 and 0 < min(widths) <= _FIELDS:
        return [_leaves(list(field)) for field in zip(*rows)]
    return [_leaves(entries)]


def _leaves(entries: list[object]) -> Series:
    return [list(leaves_of(entry)) for entry in entries]


def _digest(column: Column, series: Series) -> str:
    leaves = [_from_anywhere(leaf) if isinstance(leaf, str) else leaf for entry in series for leaf in entry]
    return hashed(ascii([column.part, leaves]))[:_DIGITS]


def _may_select(series: Series, length: int) -> bool:
    """Names and indices may, as those of a shuffle or a resampling do. A few classes and measured values cannot."""
    leaves = [leaf for entry in series for leaf in entry]
    has_indices = any(type(leaf) is int and 4 * abs(leaf) >= length for leaf in leaves)
    return has_indices or 4 * len({leaf for leaf in leaves if isinstance(leaf, (str, bytes))}) > len(series)


def _folders(lists: list[Column], known: list[str], length: int) -> set[str]:
    """Two splits may number their files alike, so names such as 0001.png tell little without their folders."""
    found = set()
    has_counters = has_ids = False
    for series in (series for column in lists for series in _fields(column.entries)):
        names = [entry[0] for entry in series if entry and isinstance(entry[0], str)]
        if len(names) < len(series) or not _may_select(series, length):
            continue
        if files := files_named(names, known):
            folders = {os.path.realpath(folder) for folder in set(map(os.path.dirname, files))}
        elif os.path.isabs(names[0]) or "://" in names[0]:
            folders = {name.partition("?")[0].rpartition("/")[0] for name in names}
        else:
            are_counters = all(_is_counter(name, length) for name in names)
            has_counters |= are_counters
            has_ids |= not are_counters
            continue
        found.add(hashed(ascii(sorted(folders)))[:_DIGITS])
    return {NOT_FOUND} if has_counters and not (found or has_ids) else found


def _is_counter(name: str, length: int) -> bool:
    numbers = re.findall(r"[0-9]{1,18}", name)
    return " " not in name and 0 < len(numbers) <= 3 and all(int(number) <= 2 * length for number in numbers)


def _tells_rows_apart(series: Series, length: int) -> bool:
    """Labels and indices do not: two lists of files in different orders may have the same."""
    are_small = all(isinstance(leaf, int) and leaf < length for entry in series for leaf in entry)
    return not are_small and len(set(map(ascii, series))) > 0.9 * len(series)


def _from_anywhere(text: str) -> str:
    return text.rpartition("/")[2] if "/" in text and " " not in text.rpartition("/")[2] else text
