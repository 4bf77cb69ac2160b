"""Encodes the records of one array, and surveys them. Samples that are shaped alike share all of that work."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import chain
from typing import Any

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

    __slots__ = ("heads", "template", "uses")

    def __init__(self, template: record.Template) -> None:
        self.template = template
        self.heads: dict[_Shapes, bytes] = {}
        self.uses: dict[_Shapes, int] = {}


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

    def encode_columns(self, columns: Mapping[str, FlatColumn]) -> list[bytes]:
        """What `encode` gives for each row."""
        structures = zip(*(column.structures for column in columns.values()))
        rows = list(zip(structures, zip(*(column.shapes for column in columns.values()))))
        heads = {}
        for row, uses in Counter(rows).items():
            shapes = tuple([shape for shape in row[1] if shape is not None])
            heads[row], _ = self._head(("dict", tuple(columns), row[0]), shapes, uses)
        in_order = sorted(columns.values(), key=_item_size, reverse=True)  # as in `record.Template`
        return list(map(b"".join, zip(map(heads.__getitem__, rows), *(column.data for column in in_order))))

    def _head(self, structure: Structure, shapes: _Shapes, uses: int) -> tuple[bytes, list[int]]:
        """The head of such records, and the order of their arrays. `uses` of them are counted for the survey."""
        alike = self._alike.get(structure)
        if alike is None:
            alike = self._alike[structure] = _Alike(record.template_of(structure, len(shapes)))
        head = alike.heads.get(shapes)
        if head is None:
            head = alike.heads[shapes] = alike.template.head(shapes)
            alike.uses[shapes] = uses
            self._size += len(head)
            if self._size > _KEPT_BYTES * (min(len(structure[1]), 4) or 1):
                self.survey()
        else:
            alike.uses[shapes] += uses
        return head, alike.template.order

    def survey(self) -> Survey:
        """The survey of all records so far."""
        for structure, alike in self._alike.items():
            axes = chain.from_iterable(chain.from_iterable(alike.uses))
            self._survey.add(structure, axes, list(alike.uses.values()))
        self._alike.clear()
        self._size = 0
        return self._survey


def _item_size(column: FlatColumn) -> int:
    filled = (structure for structure, shape in zip(column.structures, column.shapes) if shape is not None)
    return next((DTYPES[dtype].itemsize for _, dtype, _ in filled), 0)
