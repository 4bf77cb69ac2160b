"""Many small samples at once, feature by feature, so that each step of writing them is taken once for all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, chain
from operator import attrgetter
from typing import Any, NamedTuple, Optional

import numpy as np
from numpy.typing import NDArray

from featcache.format.chunks.values import DTYPES, MAX_NODES, Flat, Structure, flatten, numbers_of

Shape = tuple[int, ...]
shape_of: Callable[[NDArray[Any]], Shape] = attrgetter("shape")

FEWEST_TOGETHER, MOST_TOGETHER = 8, 512  # samples that are worth making columns of
# Columns are copied more than once. So they gain only with small samples, or with small features while all of them fit
# into the processor's cache.
_SAMPLE_BYTES, _FEATURE_BYTES, _CACHED_BYTES = 8 << 10, 2 << 10, 1 << 20
_PLAIN = {dtype: dtype.name for dtype in DTYPES.values()}
_EMPTY_LIST = ("list", ())


class FlatColumn(NamedTuple):
    """One feature of each sample, as `flatten` gives it. Each is one array, of the same dtype, or has none."""

    structures: list[Structure]
    shapes: list[Optional[Shape]]  # None where there is no array
    data: list[bytes]  # each array's, in C order

    def flat(self, row: int) -> Flat:
        structure, shape = self.structures[row], self.shapes[row]
        return structure, [] if shape is None else [np.ndarray(shape, DTYPES[structure[1]], self.data[row])]


class Columns(NamedTuple):
    features: dict[str, FlatColumn]
    size: int  # bytes of all arrays

    def sample(self, row: int) -> dict[str, Flat]:
        return {name: column.flat(row) for name, column in self.features.items()}

    def starting_at(self, row: int) -> Columns:
        """The samples from `row` on. `size` still counts all of them."""
        rest = {
            name: FlatColumn(structures[row:], shapes[row:], data[row:])
            for name, (structures, shapes, data) in self.features.items()
        }
        return Columns(rest, self.size)


def columns_of(results: Sequence[Any]) -> Columns | None:
    """None unless all results are small dicts with the same names, of numbers, texts, arrays or lists of numbers."""
    if set(map(type, results)) != {dict}:
        return None
    names = list(results[0])
    room = max(_SAMPLE_BYTES * len(results), min(_FEATURE_BYTES * len(names) * len(results), _CACHED_BYTES))
    if sum(value.nbytes for value in results[0].values() if type(value) is np.ndarray) * len(results) > 2 * room:
        return None  # which is otherwise found out only after much has been copied
    if list(chain.from_iterable(results)) != names * len(results):
        return None
    values = list(chain.from_iterable(map(dict.values, results)))
    features = {}
    size = 0
    for place, name in enumerate(names):
        found = _column(values[place :: len(names)], room - size) if type(name) is str else None
        if found is None:
            return None
        features[name] = found[0]
        size += found[1]
    return Columns(features, size) if 0 < len(features) <= MAX_NODES else None


def _column(values: list[Any], room: int) -> tuple[FlatColumn, int] | None:
    """The column and its size in bytes. None if the values are unlike, or take more than `room` bytes."""
    kinds = set(map(type, values))
    if kinds == {list}:
        return _lists(values, room)
    if kinds == {np.ndarray}:
        return _arrays(values, room)
    if kinds in ({int}, {float}, {bool}) and (numbers := numbers_of(values)) is not None:
        structure = (kinds.pop().__name__, _PLAIN[numbers.dtype], 0)
        scalars = numbers.view(f"V{numbers.itemsize}").tolist()
        return FlatColumn([structure] * len(values), [()] * len(values), scalars), numbers.nbytes
    if all(issubclass(kind, (np.ndarray, np.generic, str, bytes, int, float, type(None))) for kind in kinds):
        return _one_by_one(values, room)
    return None


def _arrays(arrays: Sequence[NDArray[Any]], room: int) -> tuple[FlatColumn, int] | None:
    dtype = arrays[0].dtype
    shapes = list(map(shape_of, arrays))
    sizes = list(map(attrgetter("nbytes"), arrays))
    is_plain = dtype in _PLAIN and list(map(attrgetter("dtype"), arrays)).count(dtype) == len(arrays)
    if not is_plain or len(set(map(len, shapes))) > 1 or (0 in sizes and max(chain.from_iterable(shapes)) > room):
        return _one_by_one(arrays, room)
    size = sum(sizes)
    if size > room:
        return None
    structure = ("array", _PLAIN[dtype], len(shapes[0]))
    return FlatColumn([structure] * len(arrays), [*shapes], list(map(np.ndarray.tobytes, arrays))), size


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
    structure = ("numbers", _PLAIN[numbers.dtype], 1)
    data = numbers.tobytes()
    ends = list(accumulate([length * numbers.itemsize for length in lengths]))
    column = FlatColumn(
        [structure if length else _EMPTY_LIST for length in lengths],
        [(length,) if length else None for length in lengths],
        [data[start:end] for start, end in zip([0, *ends], ends)],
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
        size += arrays[0].nbytes if arrays else 0
        if size > room or len(arrays) > 1:
            return None
        column.structures.append(structure)
        column.shapes.append(arrays[0].shape if arrays else None)
        column.data.append(arrays[0].tobytes() if arrays else b"")
    leaves = set(column.structures) - {("none",)}
    return (column, size) if len({leaf[1] for leaf in leaves}) <= 1 else None
