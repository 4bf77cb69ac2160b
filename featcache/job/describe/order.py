"""Which rows a map-style dataset has, and in which order, whatever it makes of them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from featcache.format.provenance.row_order import NOT_FOUND, RowOrder, mark_of, marked_rows
from featcache.job.describe.checksums import hashed
from featcache.job.describe.dataset_files import files_named, folders_among
from featcache.job.describe.datasets import Column, Insides, entries_at, insides_of, leaves_of, length_of
from featcache.job.describe.label_tables import entries_by_index, entries_by_name

Series = list[list[object]]  # for some rows, the plain values in one field
_FIELDS = 16  # of an entry that is taken apart
_NAME_LISTS = 4  # whose marks are kept, since each takes 2.5 kB of every footer
_DIGITS = 12  # of a digest, since a wide table has many


class _Field(NamedTuple):
    name: str  # of the value that holds it
    digest: str
    may_select: bool  # whether it may decide which sample a row is


def order_of(dataset: object, first: int | None = None) -> RowOrder:
    """With `first`, as if it had only so many rows."""
    length = first or length_of(dataset)
    insides = insides_of(dataset, first)
    lists = _lists_of(insides)
    fields = _fields_of(insides, length)
    selectors = {field.digest for field in fields if field.may_select}
    labels = [field.digest for field in fields if not field.may_select]
    if not lists:
        labels.append(hashed(type(dataset).__name__)[:_DIGITS])
    is_seen = any(_tells_rows_apart(_leaves(column.entries), length) for column in lists)
    folders = _folders(lists, folders_among(insides.texts), length)
    marks: set[str] = set()
    with suppress(Exception):  # any object may resist, and then tells nothing
        marks = set() if first else _marks(insides)
    digests = selectors, labels, folders, marks
    return RowOrder(length, is_seen, *(tuple(sorted(some)) for some in digests))


def changed_columns(dataset: object, earlier: RowOrder) -> list[str]:
    """The names of the values that are not as they were, in the rows that it had then."""
    fields = _fields_of(insides_of(dataset, earlier.length), earlier.length)
    known = {*earlier.selectors, *earlier.labels}
    return list(dict.fromkeys(field.name for field in fields if field.digest not in known))


def _lists_of(insides: Insides) -> list[Column]:
    """A list with a gap may be a memo, which one process has filled."""
    return [column for column in insides.columns if not any(entry is None for entry in column.entries)]


def _fields_of(insides: Insides, length: int) -> list[_Field]:
    fields = []
    names = []
    for column in _lists_of(insides):
        for series in _series_of(column.entries):
            fields.append(_Field(column.name, _digest(column.part, series), _may_select(series, length)))
            if fields[-1].may_select and all(len(entry) == 1 for entry in series):
                names.append([entry[0] for entry in series])
    for name, table in insides.tables.items():
        if len(table) == insides.length and (by_index := entries_by_index(table, length)):
            is_of_indices = all(type(entry) is int for entry in by_index) and _may_select(_leaves(by_index), length)
            fields.append(_Field(name, _digest((), _leaves(by_index)), is_of_indices))
        else:
            digests = {_digest((), _leaves(found)) for own in names if (found := entries_by_name(table, own))}
            fields += [_Field(name, digest, False) for digest in digests]
    return fields


def _series_of(entries: list[Any]) -> list[Series]:
    """A list of (file, label) pairs counts as two lists, since another dataset may have the files alone."""
    rows = [list(entry.values()) if isinstance(entry, Mapping) else entry for entry in entries]
    widths = {len(row) if isinstance(row, (list, tuple)) else 0 for row in rows}
    if len(widths) == 1 and 0 < min(widths) <= _FIELDS:
        return [_leaves(list(field)) for field in zip(*rows)]
    return [_leaves(entries)]


def _leaves(entries: list[object]) -> Series:
    return [list(leaves_of(entry)) for entry in entries]


def _digest(part: tuple[int, ...], series: Series) -> str:
    leaves = [_from_anywhere(leaf) if isinstance(leaf, str) else leaf for entry in series for leaf in entry]
    return hashed(ascii([part, leaves]))[:_DIGITS]


def _may_select(series: Series, length: int) -> bool:
    """Names and indices may, as those of a shuffle or a resampling do. A few classes and measured values cannot."""
    leaves = [leaf for entry in series for leaf in entry]
    has_indices = any(type(leaf) is int and 4 * abs(leaf) >= length for leaf in leaves)
    return has_indices or 4 * len({leaf for leaf in leaves if isinstance(leaf, (str, bytes))}) > len(series)


def _folders(lists: list[Column], known: list[str], length: int) -> set[str]:
    """Two splits may number their files alike, so names such as 0001.png tell little without their folders."""
    found = set()
    has_counters = has_ids = False
    for series in (series for column in lists for series in _series_of(column.entries)):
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


def _marks(insides: Insides) -> set[str]:
    """Of the lists of names in which it is clear which entry is which row."""
    rows, length = marked_rows(insides.length), insides.length
    for subset in insides.subsets:
        if len(subset) != length:
            return set()
        length = length_of(subset.dataset)
        rows = [int(subset.indices[row]) % length for row in rows]
    lists = [each for each in _lists_of(insides) if all(each.whole is not s.indices for s in insides.subsets)]
    if insides.parts or any(_reorders(series, length) for each in lists for series in _series_of(each.entries)):
        return set()
    found = set()
    for column in (each for each in lists if len(each.whole) == length):
        for series in _series_of(entries_at(column.whole, rows)):
            names = [entry[0] for entry in series if len(entry) == 1 and isinstance(entry[0], str)]
            if len(names) == len(rows) and _may_select(series, length):
                found.add("".join(map(mark_of, names)))
    return set(sorted(found)[:_NAME_LISTS])


def _reorders(series: Series, length: int) -> bool:
    """Whether it may be a shuffle or a resampling of the rows."""
    indices = [entry[0] for entry in series if len(entry) == 1 and type(entry[0]) is int and entry[0] < length]
    return len(indices) == len(series) < 2 * len(set(indices)) and indices != sorted(set(indices))


def _is_counter(name: str, length: int) -> bool:
    numbers = re.findall(r"[0-9]{1,18}", name)
    return " " not in name and 0 < len(numbers) <= 3 and all(int(number) <= 2 * length for number in numbers)


def _tells_rows_apart(series: Series, length: int) -> bool:
    """Labels and indices do not: two lists of files in different orders may have the same."""
    are_small = all(isinstance(leaf, int) and leaf < length for entry in series for leaf in entry)
    return not are_small and len(set(map(ascii, series))) > 0.9 * len(series)


def _from_anywhere(text: str) -> str:
    return text.rpartition("/")[2] if "/" in text and " " not in text.rpartition("/")[2] else text
