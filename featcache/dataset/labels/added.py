"""Tags that `with_tags` adds to a view: a table, and each sample's row in it."""

from __future__ import annotations

import warnings
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featcache.dataset.chain import Chain, Ints, Segment
from featcache.dataset.joins.reader import Join
from featcache.dataset.labels.numbered import check_counted_once, check_named_once, check_names, check_row_count
from featcache.dataset.labels.table import LabelTable
from featcache.dataset.numbering import numbering_of
from featcache.dataset.rows import RowMap
from featcache.dataset.source import as_kind, take
from featcache.errors import UsageError
from featcache.format import document
from featcache.format.provenance.row_order import RowOrder
from featcache.format.tags import ITEM_TAGS, arrow_numbers, arrow_type, common_type, numpy_numbers
from featcache.units import show_count, show_some


class Labels:
    def __init__(self, table: LabelTable, types: dict[str, str], rows: RowMap, amended: frozenset[str]) -> None:
        self._table = table
        self.types = types
        self._rows = rows  # for each row of a segment, the table's
        self._amended = amended  # the tags whose older values stay where the table has no row

    @cached_property
    def digest(self) -> str:
        return document.digest(self._table.digest, self.types, self._rows.digest, sorted(self._amended))

    def at(self, rows: Ints) -> dict[str, pa.ChunkedArray]:
        """For a digest: the table's values for these rows, and under the name "" which rows keep their older ones."""
        own = self._rows[rows]
        values = {name: take(column, own) for name, column in self._table.columns.items()}
        return values | {"": pa.chunked_array([arrow_numbers((own < 0) & bool(self._amended))])}

    def column(self, name: str, rows: Ints | None, kind: str, older: Segment, *, dictionary: bool) -> pa.ChunkedArray:
        own = self._rows[np.arange(len(self._rows)) if rows is None else rows]
        values = self._table.columns[name]
        if name not in self._amended:
            return take(as_kind(values, kind, dictionary=dictionary), own)
        values = take(as_kind(values, kind, dictionary=False), own)
        mixed = pc.if_else(arrow_numbers(own >= 0), values, older.column(name, rows, kind, dictionary=False))
        return as_kind(mixed, kind, dictionary=dictionary)


def labelled(chain: Chain, rows: Ints, table: LabelTable, *, same_rows: bool) -> Chain:
    """The chain with the table's tags, for a view of these rows."""
    _refuse_unseen(chain, table)
    on = table.on if table.on in chain.column_names else "key"
    order = RowOrder.parse(numbering_of(chain))
    if on == "key" and order:
        if same_rows:
            check_row_count(table, order, chain.places)
        check_names(table, order, chain.places)
    places = _places_in(table, chain, on)
    if on == "key":
        check_counted_once(table, chain, rows, places)
    elif order:
        check_named_once(table, order, places[: chain.bounds[1]])
    if hidden := [repr(name) for name in table.types if name in chain.features]:
        warnings.warn(
            f"The samples have their own {show_some(hidden)}, which {table.name} does not replace: it only adds tags, "
            "so batches will hold the stored values. To train on the table's, give the column another name, and "
            "open the cache with that name in tags=.",
            stacklevel=3,
        )
    if on == "key" and numbering_of(chain) and not same_rows:
        warnings.warn(
            f"The keys of {chain.places} are only row numbers, so the labels are right only if {table.name} numbers "
            "the same rows in the same order. If it does, pass same_rows=True.",
            stacklevel=3,
        )
    lacking = int((places[rows] < 0).sum())
    amended = [name for name in table.types if name in chain.tag_names] if lacking else []
    types = table.types | {name: _amended_type(chain, table, name) for name in amended}
    if amended:
        warnings.warn(
            f"{table.name} has no row for {lacking:,} of {show_count(len(rows), 'sample')}. Those samples keep their "
            f"old values of {show_some([repr(name) for name in amended])}.",
            stacklevel=3,
        )
    unset = [repr(name) for name in table.types if name in chain.inside and name not in amended]
    if lacking and unset and chain.transforms:  # which hide from a loader that the tag may be None
        warnings.warn(
            f"{table.name} has no row for {lacking:,} of {show_count(len(rows), 'sample')}, so the transform gets None "
            f"as their {show_some(unset)}. To leave them out, use ds.filter(pc.field({unset[0]}).is_valid()), where "
            "pc is pyarrow.compute.",
            stacklevel=3,
        )
    segments = [
        segment._replace(labels=(*segment.labels, Labels(table, types, RowMap(places[start:end]), frozenset(amended))))
        for segment, start, end in zip(chain.segments, chain.bounds, chain.bounds[1:])
    ]
    return Chain(segments, chain.inside)


def _refuse_unseen(chain: Chain, table: LabelTable) -> None:
    """A side of a join gives its own tags to its own transform, which would go on seeing the old ones."""
    for reader, _, _ in chain.segments:
        for link in reader.links if isinstance(reader, Join) else ():
            _refuse_unseen(link.chain, table)
            if names := [name for name in link.chain.inside if name in table.types]:
                raise UsageError(
                    f"Cannot set the tag {names[0]!r} on this join: the transform of {link.chain.places} reads it, and "
                    "would not see the new values. Call with_tags on that Dataset first, and then join."
                )


def _places_in(table: LabelTable, chain: Chain, on: str) -> np.ndarray:
    """For each row of the chain, the table's row with its value of `on`, or -1."""
    kind = chain.tag_type(on) or "str"
    names = table.names_as(kind)
    counted = pc.value_counts(names)
    if len(counted) < len(names):
        most = int(numpy_numbers(counted.field("counts"), np.int64).argmax())
        raise UsageError(
            f"{table.name} has several rows with {table.on} = {counted.field('values')[most].as_py()!r}. Keep one."
        )
    own = chain.column(on, None, dictionary=False)
    found = pc.index_in(own, value_set=names.cast(own.type))
    places = np.where(numpy_numbers(found.is_valid().cast(pa.uint8()), np.bool_), numpy_numbers(found, np.int32), -1)
    is_used = np.zeros(len(names), bool)
    is_used[places[places >= 0]] = True
    unused = np.flatnonzero(~is_used)
    if len(unused):
        shown = show_some([repr(names[place].as_py()) for place in unused[:5].tolist()], len(unused))
        problem = f"{len(unused):,} of {show_count(len(names), 'row')} of {table.name} match no sample's {on}: {shown}."
        if len(own) and not is_used.any():
            tags = [repr(name) for name in chain.tag_names if name not in (*ITEM_TAGS, on)]
            by_tag = f" To match by a tag ({show_some(tags)}), the column must have that tag's name." if tags else ""
            by_name = (
                " If the keys are numbers and the rows have names, first add each sample's name, from a list in the "
                f"samples' order: with_tags({{'key': range(len(names)), {table.on!r}: names}}, same_rows=True)."
            )
            raise UsageError(
                f"{problem} The samples have values such as {own[0].as_py()!r}. Write the column {table.on!r} in "
                f"that form, or match by another column with on=.{by_tag}{by_name * (on == 'key')}"
            )
        warnings.warn(problem, stacklevel=4)
    return places


def _amended_type(chain: Chain, table: LabelTable, name: str) -> str:
    """The type of a tag of which the table replaces some values."""
    old, new = chain.tag_type(name), table.types[name]
    if old != new and "str" in (old, new):
        raise UsageError(
            f"The tag {name!r} is {old} in the cache and {new} in {table.name}. The types must agree, since samples "
            f"without a row keep their old values. Pass types={{{name!r}: {old}}}."
        )

    def values(place: int) -> pa.ChunkedArray:
        return table.columns[name].cast(arrow_type(new)) if place else chain.column(name, None, dictionary=False)

    return common_type(name, [old, new], values)
