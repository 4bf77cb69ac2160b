"""Encodes the records of one array, and surveys them. Samples that are shaped alike share all of that work."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import repeat
from typing import Any

from numpy.typing import NDArray

from featcache.format.chunks import record
from featcache.format.chunks.values import DTYPES, Flat, Structure
from featcache.format.encoding.columns import FlatColumn
from featcache.format.encoding.survey import Survey

_KEPT_BYTES = 1 << 18  # of heads


def _as_one(features: Mapping[str, Flat]) -> Flat:
    structure = ("dict", tuple(features), tuple([inner for inner, _ in features.values()]))
    return structure, [array for _, own in features.values() for array in own]


def encode_features(features: Mapping[str, Flat]) -> bytes:
    """Outside any survey."""
    return record.encode(*_as_one(features))


class _Head:
    """How the records of one structure, with arrays of the same shapes, begin."""

    __slots__ = ("axes", "data", "order", "structure", "uses")

    def __init__(self, features: Mapping[str, Flat]) -> None:
        self.structure, arrays = _as_one(features)
        self.data, self.order = record.head_of(self.structure, arrays)
        self.axes = [axis for array in arrays for axis in array.shape]
        self.uses = 0


class RecordEncoder:
    def __init__(self) -> None:
        self._survey = Survey()
        self._heads: dict[tuple[object, ...], _Head] = {}  # by each feature's name, structure and shapes
        self._size = 0

    def encode(self, features: Mapping[str, Flat]) -> bytes:
        if self._size > _KEPT_BYTES:
            self.survey()
        form: list[object] = []
        arrays: list[NDArray[Any]] = []
        for name, (structure, own) in features.items():
            form += (name, structure)
            arrays += own
            for array in own:
                form.append(array.shape)
        key = tuple(form)
        head = self._heads.get(key) or self._new_head(key, features)
        head.uses += 1
        parts: list[Any] = [head.data]
        for place in head.order:
            parts.append(arrays[place])
        return b"".join(parts)

    def encode_columns(self, columns: Mapping[str, FlatColumn]) -> list[bytes]:
        """What `encode` gives for each row."""
        if self._size > _KEPT_BYTES:
            self.survey()
        forms = [part for name, column in columns.items() for part in (repeat(name), column.structures, column.shapes)]
        heads = []
        for row, key in enumerate(zip(*forms)):
            head = self._heads.get(key)
            if head is None:
                head = self._new_head(key, {name: column.flat(row) for name, column in columns.items()})
            head.uses += 1
            heads.append(head.data)
        in_order = sorted(columns.values(), key=_item_size, reverse=True)  # as in `record.head_of`
        return list(map(b"".join, zip(heads, *(column.arrays for column in in_order))))

    def _new_head(self, key: tuple[object, ...], features: Mapping[str, Flat]) -> _Head:
        head = self._heads[key] = _Head(features)
        self._size += len(head.data)
        return head

    def survey(self) -> Survey:
        """Of all records so far."""
        alike: dict[Structure, list[_Head]] = {}
        for head in self._heads.values():
            alike.setdefault(head.structure, []).append(head)
        for structure, heads in alike.items():
            self._survey.add(structure, [head.axes for head in heads], [head.uses for head in heads])
        self._heads.clear()
        self._size = 0
        return self._survey


def _item_size(column: FlatColumn) -> int:
    filled = (structure for structure, shape in zip(column.structures, column.shapes) if shape is not None)
    return next((DTYPES[dtype].itemsize for _, dtype, _ in filled), 0)
