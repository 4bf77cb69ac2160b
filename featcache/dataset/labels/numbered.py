"""Whether a table that numbers its rows has those of the dataset that a cache was built from."""

from __future__ import annotations

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.dataset.chain import Chain, Ints
from featcache.dataset.labels.table import LabelTable
from featcache.dataset.numbering import numbering_of
from featcache.errors import UsageError
from featcache.format.provenance.row_names import SEARCHED, extension_of, find_move, marked_rows
from featcache.format.provenance.row_order import RowOrder
from featcache.format.tags import arrow_numbers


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


def check_counted_once(table: LabelTable, chain: Chain, rows: Ints, places: Ints) -> None:
    """Each cache of a concatenation counts its rows from 0. `places` has the table's row for each of the chain's."""
    numberings = [numbering_of(Chain([segment])) for segment in chain.segments] if len(chain.segments) > 1 else []
    if len(set(numberings) - {""}) < 2:
        return
    taken = np.zeros(len(table.names), bool)
    segments = np.searchsorted(chain.bounds, rows, side="right") - 1
    for numbering in set(numberings) - {""}:
        own = places[rows[np.isin(segments, [at for at, each in enumerate(numberings) if each == numbering])]]
        if taken[own[own >= 0]].any():
            raise UsageError(
                f"{chain.places} each number their rows from 0, so a row of {table.name} would label several "
                "different samples. Call with_tags on each Dataset, and then fc.concat."
            )
        taken[own[own >= 0]] = True


def check_named_once(table: LabelTable, order: RowOrder, places: Ints) -> None:
    """A row may label many samples on purpose. But files of one name in several folders are different samples."""
    in_folders = {names.extension for names in order.names if names.extension and names.depth > 1}
    if not in_folders:
        return
    counts = np.bincount(places[places >= 0], minlength=1)
    name = str(table.names[int(counts.argmax())].as_py()) if counts.max() > 1 else ""
    if "/" not in name and extension_of(name) in in_folders:
        warnings.warn(
            f"The row {name!r} of {table.name} labels {counts.max():,} samples, and the dataset's files lie in several "
            "folders. If those are different files of one name, put the folder in the names, as in cat/1.jpg.",
            stacklevel=4,
        )


def check_names(table: LabelTable, order: RowOrder, place: str) -> None:
    """Refuses a table that has the dataset's names under other numbers, and warns of one that has other files."""
    lists = _lists_of_names(table, order) if order.names else {}
    if move := find_move(order.names, order.length, list(lists.values())):
        raise UsageError(
            f"In {table.name}, {move.name!r} has the number {move.now}. But that was the name of row {move.before} in "
            f"the dataset that {place} was built from, so the labels would go to the wrong samples. Take the names "
            "from the dataset itself, in its order. If its files have changed, call fc.cache again with rebuild=True. "
            "If the column names other samples on purpose, add one with their own names."
        )
    files = [names for names in order.names if names.extension and names.depth == 1]
    pairs = [(column, names, names.astray(order.length, lists[column])) for column in lists for names in files]
    if not all(astray for *_, astray in pairs):  # some column has the dataset's files
        return
    for column, names, astray in pairs:
        if extension_of(next(iter(lists[column].values()))) == names.extension:
            row = next(iter(astray))
            warnings.warn(
                f"The column {column!r} of {table.name} names other files than the dataset that {place} was built "
                f"from: row {row} was not {lists[column][row]!r}. If they are the files of another split, the labels "
                "go to the wrong samples. Take the names from the dataset itself.",
                stacklevel=4,
            )
            return


def _lists_of_names(table: LabelTable, order: RowOrder) -> dict[str, dict[str, str]]:
    """Of each column of text that holds no classes, the first rows and the marked ones."""
    keys = table.names_as("str")
    marked = arrow_numbers(np.array(marked_rows(order.length))).cast(pa.string())
    places = pc.index_in(marked, value_set=keys).drop_null()
    lists = {}
    for column, values in table.columns.items():
        if table.types[column] == "str" and 2 * pc.count_distinct(values.take(places)).as_py() > len(places):
            rows = keys[:SEARCHED].to_pylist() + keys.take(places).to_pylist()
            names = values[:SEARCHED].to_pylist() + values.take(places).to_pylist()
            if listed := {row: name for row, name in zip(rows, names) if name}:
                lists[column] = listed
    return lists
