"""Encodes the records of one array, and surveys them. Samples that are shaped alike share all of that work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from featcache.format.chunks import record
from featcache.format.chunks.values import DTYPES, Flat, Structure
from featcache.format.encoding.columns import FlatColumn, Shape, shape_of
from featcache.format.encoding.survey import Survey

_KEPT_BYTES = 1 << 18  # of heads, for each of up to four features
_Shapes = tuple[Shape, ...]


def _as_one(features: Mapping[str, Flat]) -> Flat:
    structures = []
    arrays: list[NDArray[Any]] = []
    for structure, own in features.values():
        structures.append(structure)
        arrays += own
    return ("dict", tuple(features), tuple(structures)), arrays


def encode_features(features: Mapping[str, Flat]) -> bytes:
    """One record, which no survey counts."""
    return record.encode(*_as_one(features))


class _Alike:
    """The records of one structure, by their arrays' shapes."""

    __slots__ = ("heads", "tables", "template", "uses")

    def __init__(self, template: record.Template) -> None:
        self.template = template
        self.heads: dict[_Shapes, bytes] = {}
        self.uses: dict[_Shapes, int] = {}
        self.tables: list[NDArray[np.int64]] = []  # a row of axes for each record whose head was not kept


class RecordEncoder:
    def __init__(self) -> None:
        self._survey = Survey()
        self._alike: dict[Structure, _Alike] = {}
        self._size = 0

    def encode(self, features: Mapping[str, Flat]) -> bytes:
        structure, arrays = _as_one(features)
        head, order = self._head(structure, tuple(map(shape_of, arrays)), 1)
        parts: list[Any] = [head]
        for place in order:
            parts.append(arrays[place])
        return b"".join(parts)

    def encode_columns(self, columns: Mapping[str, FlatColumn]) -> Iterator[bytes]:
        """What `encode` gives for each row."""
        heads = self._new_heads(columns) if _shapes_rarely_repeat(columns.values()) else self._shared_heads(columns)
        in_order = sorted(columns.values(), key=_item_size, reverse=True)  # as in `record.Template`
        return map(b"".join, zip(heads, *(column.data for column in in_order)))

    def _shared_heads(self, columns: Mapping[str, FlatColumn]) -> Iterable[bytes]:
        structures = zip(*(column.structures for column in columns.values()))
        rows = list(zip(structures, zip(*(column.shapes for column in columns.values()))))
        heads = {}
        for row, uses in Counter(rows).items():
            shapes = tuple([shape for shape in row[1] if shape is not None])
            heads[row], _ = self._head(("dict", tuple(columns), row[0]), shapes, uses)
        return map(heads.__getitem__, rows)

    def _new_heads(self, columns: Mapping[str, FlatColumn]) -> Iterable[bytes]:
        """Of rows that have one structure. They are made together, and not kept."""
        structure = ("dict", tuple(columns), tuple([column.structures[0] for column in columns.values()]))
        filled = [column for column in columns.values() if column.shapes[0] is not None]
        alike = self._alike.get(structure) or self._begin(structure, len(filled))
        axes = [list(zip(*column.shapes)) for column in filled]
        heads = alike.template.heads(axes, [list(map(len, column.data)) for column in filled])
        table = np.fromiter(chain.from_iterable(chain.from_iterable(axes)), np.int64).reshape(-1, len(heads)).T
        alike.tables.append(table)
        self._keep(table.nbytes, len(columns))
        return heads

    def _head(self, structure: Structure, shapes: _Shapes, uses: int) -> tuple[bytes, list[int]]:
        """The head of such records, and the order of their arrays. `uses` of them are counted for the survey."""
        alike = self._alike.get(structure) or self._begin(structure, len(shapes))
        head = alike.heads.get(shapes)
        if head is None:
            head = alike.heads[shapes] = alike.template.head(shapes)
            alike.uses[shapes] = uses
            self._keep(len(head), len(structure[1]))
        else:
            alike.uses[shapes] += uses
        return head, alike.template.order

    def _begin(self, structure: Structure, arrays: int) -> _Alike:
        alike = self._alike[structure] = _Alike(record.template_of(structure, arrays))
        return alike

    def _keep(self, size: int, features: int) -> None:
        """So many more bytes wait for the survey."""
        self._size += size
        if self._size > _KEPT_BYTES * (min(features, 4) or 1):
            self.survey()

    def survey(self) -> Survey:
        """The survey of all records so far."""
        for structure, alike in self._alike.items():
            if alike.uses:
                axes = np.fromiter(chain.from_iterable(chain.from_iterable(alike.uses)), np.int64)
                self._survey.add(structure, axes, list(alike.uses.values()))
            if alike.tables:
                table = np.concatenate(alike.tables)
                self._survey.add(structure, table, [1] * len(table))
        self._alike.clear()
        self._size = 0
        return self._survey


def _shapes_rarely_repeat(columns: Collection[FlatColumn]) -> bool:
    """Whether there are several rows of one structure, of which at most one in eight has another's shapes."""
    if any(column.structures.count(column.structures[0]) < len(column.structures) for column in columns):
        return False
    rows = list(zip(*(column.shapes for column in columns)))
    return len(set(rows)) > max(1, len(rows) * 7 // 8)


def _item_size(column: FlatColumn) -> int:
    filled = (structure for structure, shape in zip(column.structures, column.shapes) if shape is not None)
    return next((DTYPES[dtype].itemsize for _, dtype, _ in filled), 0)
