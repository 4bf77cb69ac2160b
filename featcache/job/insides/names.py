"""The name of each row of a map-style dataset, where its lists make that clear."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from featcache.format.provenance.row_names import SEARCHED, Move, RowNames, find_move, marked_rows
from featcache.format.provenance.row_order import RowOrder
from featcache.job.insides.datasets import Insides, entries_at, insides_of
from featcache.job.insides.series import Series, lists_of, may_select, series_of

_LISTS = 4  # whose names are recorded, since each takes 2.5 kB of every footer


def row_names(insides: Insides) -> list[RowNames]:
    """Files in class folders are often numbered alike, so they are recorded with those folders too."""
    found = set()
    for names in _names_at(insides, marked_rows(insides.length))[:_LISTS]:
        depth = 1 + max(folder.count("/") + bool(folder) for folder in subfolders(names))
        found |= {RowNames.of(names, 1), RowNames.of(names, depth)}
    return sorted(found)


def subfolders(names: Sequence[str]) -> list[str]:
    """For each path, the folders below the one that holds them all. Text that is no path has none."""
    if any("/" not in name or " " in name.rpartition("/")[2] for name in names):
        return [""] * len(names)
    folders = [name.split("/")[:-1] for name in names]
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, zip(*folders))))
    return ["/".join(folder[shared:]) for folder in folders]


def moved_since(earlier: RowOrder, insides: Insides) -> Move | None:
    rows = sorted({*range(min(insides.length, SEARCHED)), *marked_rows(earlier.length)})
    rows = [row for row in rows if row < insides.length]
    lists = [dict(zip(map(str, rows), names)) for names in _names_at(insides, rows)] if earlier.names else []
    return find_move(earlier.names, earlier.length, lists)


def _names_at(insides: Insides, rows: list[int]) -> list[list[str]]:
    """For each list of names."""
    found: list[list[str]] = []
    with suppress(Exception):  # any object may resist, and then tells nothing
        length = insides.length
        inner = tuple(f"{name}." for name in insides.views)
        lists = [each for each in lists_of(insides) if not (each.part or each.name.startswith(inner))]
        if any(_reorders(series, length) for each in lists for series in series_of(each.entries)):
            return []
        for column in lists:
            if len(column.whole) == length and any(_has_names(each, length) for each in series_of(column.entries)):
                fields = zip(series_of(column.entries), series_of(entries_at(column.whole, rows)))
                named = [own for spread, own in fields if own and _has_names(spread, length)]
                found += [[str(entry[0]) for entry in series] for series in named]
        view = next(iter(insides.views.values()), None)
        if view is not None and len(view) == length:
            found += _names_in_concat(view, rows) if hasattr(view, "datasets") else _names_in_subset(view, rows)
    return found


def _names_in_subset(subset: Any, rows: list[int]) -> list[list[str]]:
    inner = insides_of(subset.dataset)
    return _names_at(inner, [int(subset.indices[row]) % inner.length for row in rows])


def _names_in_concat(concat: Any, rows: list[int]) -> list[list[str]]:
    """The first list of each part, end to end."""
    names: dict[int, str] = {}
    for part, start, end in zip(concat.datasets, [0, *concat.cumulative_sizes], concat.cumulative_sizes):
        if own := [row for row in rows if start <= row < end]:
            names.update(zip(own, _names_at(insides_of(part), [row - start for row in own])[0]))
    return [[names[row] for row in rows]]


def _has_names(series: Series, length: int) -> bool:
    return all(len(entry) == 1 and isinstance(entry[0], str) for entry in series) and may_select(series, length)


def _reorders(series: Series, length: int) -> bool:
    """Whether it may be a shuffle or a resampling of the rows."""
    indices = [entry[0] for entry in series if len(entry) == 1 and type(entry[0]) is int and entry[0] < length]
    return len(indices) == len(series) < 2 * len(set(indices)) and indices != sorted(set(indices))
