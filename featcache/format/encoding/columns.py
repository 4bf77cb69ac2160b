"""Many small samples at once, feature by feature, so that each step of writing them is taken once for all."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Optional

import numpy as np
from numpy.typing import NDArray

from featcache.format.chunks.values import MAX_NODES, Flat, Structure, flatten, numbers_of

_MAX_BYTES = 8 << 20  # of all columns, which are copied more than once. Larger samples have nothing to gain.
_EMPTY_LIST = ("list", ())
_NO_ARRAY = np.zeros(0, np.uint8)


class FlatColumn(NamedTuple):
    """One feature of each sample, as `flatten` gives it. Each is one array, of the same dtype, or has none."""

    structures: list[Structure]
    shapes: list[Optional[tuple[int, ...]]]  # None where there is no array
    arrays: list[NDArray[Any]]  # an empty one there

    def flat(self, row: int) -> Flat:
        return self.structures[row], [] if self.shapes[row] is None else [self.arrays[row]]


class Columns(NamedTuple):
    features: dict[str, FlatColumn]
    size: int  # bytes of all arrays

    def sample(self, row: int) -> dict[str, Flat]:
        return {name: column.flat(row) for name, column in self.features.items()}

    def starting_at(self, row: int) -> Columns:
        """Its `size` stays that of all."""
        rest = {
            name: FlatColumn(structures[row:], shapes[row:], arrays[row:])
            for name, (structures, shapes, arrays) in self.features.items()
        }
        return Columns(rest, self.size)


def columns_of(results: Sequence[Any]) -> Columns | None:
    """Of small dicts with the same names, whose values are numbers, texts, arrays or lists of numbers. Else None."""
    if set(map(type, results)) != {dict} or len(names := set(map(tuple, results))) > 1:
        return None
    features = {}
    size = 0
    for name, values in zip(names.pop(), zip(*map(dict.values, results))):
        found = _column(values, _MAX_BYTES - size) if type(name) is str else None
        if found is None:
            return None
        features[name] = found[0]
        size += found[1]
    return Columns(features, size) if 0 < len(features) <= MAX_NODES else None


def _column(values: Sequence[Any], room: int) -> tuple[FlatColumn, int] | None:
    """With its bytes, which are at most `room`."""
    kinds = set(map(type, values))
    if kinds == {list}:
        return _lists(values, room)
    if kinds in ({int}, {float}, {bool}) and (numbers := numbers_of(list(values))) is not None:
        structure = (kinds.pop().__name__, numbers.dtype.name, 0)
        scalars = [numbers[row, ...] for row in range(len(values))]
        return FlatColumn([structure] * len(values), [()] * len(values), scalars), numbers.nbytes
    if all(issubclass(kind, (np.ndarray, np.generic, str, bytes, int, float, type(None))) for kind in kinds):
        return _one_by_one(values, room)
    return None


def _lists(lists: Sequence[list[object]], room: int) -> tuple[FlatColumn, int] | None:
    lengths = list(map(len, lists))
    if 8 * sum(lengths) > room:
        return None
    joined: list[object] = []
    for own in lists:
        joined += own
    numbers = numbers_of(joined)
    if numbers is None:
        return None
    structure = ("numbers", numbers.dtype.name, 1)
    ends = list(accumulate(lengths))
    column = FlatColumn(
        [structure if length else _EMPTY_LIST for length in lengths],
        [(length,) if length else None for length in lengths],
        [numbers[start:end] for start, end in zip([0, *ends], ends)],
    )
    return column, numbers.nbytes


def _one_by_one(values: Sequence[object], room: int) -> tuple[FlatColumn, int] | None:
    column = FlatColumn([], [], [])
    size = 0
    for value in values:
        try:
            structure, arrays = flatten(value, "")
        except Exception:  # it is met again, and blamed on its sample
            return None
        array = arrays[0] if arrays else _NO_ARRAY
        size += array.nbytes
        if size > room or len(arrays) > 1:
            return None
        column.structures.append(structure)
        column.shapes.append(array.shape if arrays else None)
        column.arrays.append(array)
    leaves = set(column.structures) - {("none",)}
    return (column, size) if len({leaf[1] for leaf in leaves}) <= 1 else None
