"""Whether a table that numbers its rows has those of the dataset that a cache was built from."""

from __future__ import annotations

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.dataset.labels.table import LabelTable
from featcache.errors import UsageError
from featcache.format.provenance.row_order import RowOrder, mark_of, marked_rows
from featcache.format.tags import arrow_numbers

_SEARCHED = 500_000  # rows of a table in which a name is looked for, if it is not in its own row


def check_row_count(table: LabelTable, order: RowOrder, place: str) -> None:
    """A shorter table may label only some rows. But one that counts from 0 without a gap is likely a stale list."""
    keys = table.names_as("str")
    count = len(keys)
    if 1 < count < order.length and keys.to_pylist() == list(map(str, range(count))):
        warnings.warn(
            f"{table.name} numbers {count:,} rows, and {place} was built from a dataset of {order.length:,}. If "
            "rows were removed since, the later ones get the wrong labels: call fc.cache again, with rebuild=True.",
            stacklevel=4,
        )
    if count > order.length:
        raise UsageError(
            f"{table.name} has {count:,} rows, and {place} was built from a dataset of {order.length:,}, "
            "so they do not number the same rows. If that dataset was a split, give that split's rows, in its order."
        )


def check_names(table: LabelTable, order: RowOrder, place: str) -> None:
    """Refuses a table that has the dataset's names, but under other numbers."""
    texts = {name: column for name, column in table.columns.items() if table.types[name] == "str"}
    if not (texts and order.names):
        return
    keys = table.names_as("str")
    rows = marked_rows(order.length)
    places = pc.index_in(arrow_numbers(np.array(rows)).cast(pa.string()), value_set=keys)
    astray = []  # for a column and a list of the dataset: by their marks, the rows whose names differ
    for column, values in texts.items():
        names = {row: name for row, name in zip(rows, values.take(places).to_pylist()) if name}
        if 2 * len(set(names.values())) > len(names):  # else it holds classes
            for marks in order.marks:
                astray.append((column, {marks[row]: row for row in names if mark_of(names[row]) != marks[row]}))
    if not all(wrong for _, wrong in astray):  # one column is right, so another may name each sample's partner
        return
    for column, wrong in astray:
        for at, name in enumerate(texts[column][:_SEARCHED].to_pylist()):
            if name and not name.isdigit() and (row := wrong.get(mark_of(name))) is not None:
                raise UsageError(
                    f"In {table.name}, {name!r} has the number {keys[at].as_py()}. But it was row {row} of the dataset "
                    f"that {place} was built from, so the labels would go to the wrong samples. Take the names from "
                    "the dataset itself, in its order. If its files have changed, call fc.cache again with "
                    f"rebuild=True. If {column!r} names other samples on purpose, add a column with their own names."
                )
