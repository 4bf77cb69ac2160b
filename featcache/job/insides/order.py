"""Which rows a map-style dataset has, and in which order, whatever it makes of them."""

from __future__ import annotations

import os
import re
from typing import NamedTuple

from featcache.format.provenance.row_order import NOT_FOUND, RowOrder
from featcache.job.describe.checksums import hashed
from featcache.job.insides.dataset_files import files_named, folders_among
from featcache.job.insides.datasets import Column, Insides, insides_of, length_of
from featcache.job.insides.label_tables import entries_by_index, entries_by_name
from featcache.job.insides.names import row_names, subfolders
from featcache.job.insides.series import Series, as_series, lists_of, may_select, series_of

_DIGITS = 12  # of a digest, since a wide table has many


class _Field(NamedTuple):
    name: str  # of the value that holds it
    digest: str
    may_select: bool  # whether it may decide which sample a row is


def order_of(dataset: object, first: int | None = None) -> RowOrder:
    """With `first`, as if it had only so many rows."""
    length = first or length_of(dataset)
    insides = insides_of(dataset, first)
    lists = lists_of(insides)
    fields = _fields_of(insides, length)
    selectors = {field.digest for field in fields if field.may_select}
    labels = [field.digest for field in fields if not field.may_select]
    if not lists:
        labels.append(hashed(type(dataset).__name__)[:_DIGITS])
    is_seen = any(_tells_rows_apart(as_series(column.entries), length) for column in lists)
    folders = _folders(lists, folders_among(insides.texts), length)
    names = () if first else tuple(row_names(insides))
    return RowOrder(length, is_seen, tuple(sorted(selectors)), tuple(sorted(labels)), tuple(sorted(folders)), names)


def changed_columns(dataset: object, earlier: RowOrder) -> list[str]:
    """The names of the values that are not as they were, in the rows that it had then."""
    fields = _fields_of(insides_of(dataset, earlier.length), earlier.length)
    known = {*earlier.selectors, *earlier.labels}
    return list(dict.fromkeys(field.name for field in fields if field.digest not in known))


def _fields_of(insides: Insides, length: int) -> list[_Field]:
    fields = []
    names = []
    for column in lists_of(insides):
        for series in series_of(column.entries):
            fields.append(_Field(column.name, _digest(column.part, series), may_select(series, length)))
            if fields[-1].may_select and all(len(entry) == 1 for entry in series):
                names.append([entry[0] for entry in series])
                # Class folders are labels, and all that tells apart files which each class numbers alike.
                if any(folders := subfolders(list(map(str, names[-1])))):
                    fields.append(_Field(column.name, _digest(column.part, as_series(folders)), False))
    for name, table in insides.tables.items():
        if len(table) == insides.length and (by_index := entries_by_index(table, length)):
            is_of_indices = all(type(entry) is int for entry in by_index) and may_select(as_series(by_index), length)
            fields.append(_Field(name, _digest((), as_series(by_index)), is_of_indices))
        else:
            digests = {_digest((), as_series(found)) for own in names if (found := entries_by_name(table, own))}
            fields += [_Field(name, digest, False) for digest in digests]
    return fields


def _digest(part: tuple[int, ...], series: Series) -> str:
    leaves = [_from_anywhere(leaf) if isinstance(leaf, str) else leaf for entry in series for leaf in entry]
    return hashed(ascii([part, leaves]))[:_DIGITS]


def _folders(lists: list[Column], known: list[str], length: int) -> set[str]:
    """Two splits may number their files alike, so names such as 0001.png tell little without their folders."""
    found = set()
    has_counters = has_ids = False
    for series in (series for column in lists for series in series_of(column.entries)):
        names = [entry[0] for entry in series if entry and isinstance(entry[0], str)]
        if len(names) < len(series) or not may_select(series, length):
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


def _from_anywhere(line: str) -> str:
    text = line.rstrip("\r\n")  # a list file's last line gets its ending when more are appended
    return text.rpartition("/")[2] if "/" in text and " " not in text.rpartition("/")[2] else text
