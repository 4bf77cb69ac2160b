"""Which samples a filter or a split takes, from their tags."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from featcache.errors import UsageError
from featcache.format.document import arrow_texts, pack_texts
from featcache.format.tags import arrow_numbers, hash_keys, numpy_numbers
from featcache.units import show_some

_BLOCK = 1 << 20  # rows that an expression sees at once, which bounds the memory for their text
_ROW = "__row"


def _map(column: pa.ChunkedArray, function: Callable[[pa.Array], NDArray[Any]]) -> NDArray[Any]:
    """`function` of every row, computed only once for each entry of a dictionary."""
    parts = []
    for chunk in column.chunks or [pa.nulls(0, column.type)]:
        if not pa.types.is_dictionary(chunk.type):
            parts.append(function(chunk))
            continue
        values = chunk.dictionary
        codes = chunk.indices.fill_null(len(values)) if chunk.null_count else chunk.indices
        parts.append(function(pa.concat_arrays([values, pa.nulls(1, values.type)]))[numpy_numbers(codes, np.int32)])
    return np.concatenate(parts)


def wanted_values(wanted: object) -> list[object]:
    """A filter's value or values, copied into a list: the view's pickle holds it, and `wanted` may change later."""
    is_one = isinstance(wanted, (str, bytes)) or getattr(wanted, "ndim", None) == 0
    values = wanted if isinstance(wanted, Iterable) and not is_one else [wanted]
    return [_plain(value) for value in values]


def _plain(value: Any) -> object:
    """A scalar of pyarrow, numpy or torch as Python's."""
    if isinstance(value, pa.Scalar):
        return value.as_py()
    return value.item() if getattr(value, "ndim", None) == 0 else value


def matching(column: pa.ChunkedArray, name: str, values: list[object]) -> NDArray[np.bool_]:
    """Where a tag has one of these values."""
    kind = getattr(column.type, "value_type", column.type)
    is_text = kind in (pa.string(), pa.large_string())
    for value in values:
        if value is not None and not isinstance(value, str if is_text else (int, float)):
            fix = "Give a value, a list of values, or a pyarrow expression such as pc.field('speed') > 5."
            if is_text and isinstance(value, (int, float)):
                fix = f"Give {str(value)!r}, or convert the column by with_tags(..., types={{{name!r}: float}})."
            raise UsageError(
                f"The tag {name!r} holds {'text' if is_text else 'numbers'}, so it cannot equal {value!r}. {fix}"
            )
    stored = np.float64 if kind == pa.float64() else np.int64
    numeric = _as_stored(name, [value for value in values if isinstance(value, (int, float))], stored)
    strings = [value for value in values if isinstance(value, str)]
    texts = arrow_texts(pack_texts(strings)).cast(kind) if is_text else None

    def match(chunk: pa.Array) -> NDArray[np.bool_]:
        if is_text:
            found = _flags(pc.is_in(chunk, texts))
        else:
            found = np.isin(numpy_numbers(chunk.cast(pa.from_numpy_dtype(stored)), stored), numeric)
        return np.where(_flags(chunk.is_null()), None in values, found) if chunk.null_count else found

    return _map(column, match)


def _as_stored(name: str, values: list[int | float], dtype: type[np.float64 | np.int64]) -> NDArray[Any]:
    """Wanted numbers in a column's own type. numpy would compare a mixture as floats, and find neighbours equal."""
    within = [value for value in values if -(1 << 63) <= value < 1 << 63]
    if dtype is np.int64:
        return np.array([int(value) for value in within if int(value) == value], dtype)
    for value in within:
        if float(value) != value:
            raise UsageError(
                f"The tag {name!r} holds floats, and no float equals {value}. If the job gives integers, they were "
                "rounded in this cache: build it again, into a new folder. Otherwise filter by a float."
            )
    return np.array(values, dtype)


def _flags(array: pa.Array) -> NDArray[np.bool_]:
    return numpy_numbers(array.cast(pa.uint8()), np.bool_)


def satisfying(
    expression: object, names: Sequence[str], tag: Callable[[str], pa.ChunkedArray], rows: int
) -> NDArray[np.bool_]:
    """`tag` reads one of the columns that are named."""
    if not isinstance(expression, pc.Expression):
        raise UsageError("filter takes tag=value, or a pyarrow expression such as pc.field('speed') > 5.")
    try:
        # An expression cannot be asked for its fields, but its text names them all.
        return _evaluated({name: tag(name) for name in names if name in str(expression)}, rows, expression)
    except pa.ArrowException as error:
        problem = str(error).splitlines()[0].split(" in ")[0]
        raise UsageError(
            f"Cannot filter by {expression}: {problem}. The tags are: {show_some(names, limit=50)}."
        ) from None


def _evaluated(columns: Mapping[str, pa.ChunkedArray], rows: int, expression: pc.Expression) -> NDArray[np.bool_]:
    mask = np.zeros(rows, bool)
    for start in range(0, max(rows, 1), _BLOCK):
        block = {name: column[start : start + _BLOCK] for name, column in columns.items()}
        block = {name: column.cast(getattr(column.type, "value_type", column.type)) for name, column in block.items()}
        table = pa.table({**block, _ROW: arrow_numbers(np.arange(start, min(rows, start + _BLOCK), dtype=np.int64))})
        mask[numpy_numbers(table.filter(expression)[_ROW], np.int64)] = True
    return mask


def _hash_values(values: pa.Array) -> NDArray[np.uint64]:
    if values.type == pa.uint64():  # the keys' hashes
        return numpy_numbers(values, np.uint64)
    unique = values.dictionary_encode(null_encoding="encode")
    # 3 and 3.0 are one value, because a tag's type widens when the cache gains its first fraction.
    plain = [
        int(v) if isinstance(v, (bool, float)) and float(v).is_integer() else v for v in unique.dictionary.to_pylist()
    ]
    hashes: NDArray[np.uint64] = hash_keys(map(str, plain))[numpy_numbers(unique.indices, np.int32)]
    return hashes


def parts(column: pa.ChunkedArray, fractions: Mapping[str, float], seed: int) -> dict[str, NDArray[np.bool_]]:
    """For each part of a split, its rows. A value's part depends on the value and the seed alone."""
    shares = list(fractions.values()) if isinstance(fractions, Mapping) else []
    are_shares = all(isinstance(share, numbers.Real) and float(share) >= 0 for share in shares)
    if not are_shares or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise UsageError(
            f"split takes fractions that add up to 1, such as {{'train': 0.9, 'val': 0.1}}; got {fractions!r}."
        )
    names = sorted(fractions, key=str)
    edges = np.cumsum([fractions[name] for name in names])[:-1] / sum(shares)
    salt = hash_keys([f"seed {seed}"])

    def part(values: pa.Array) -> NDArray[np.int16]:
        mixed = _hash_values(values) ^ salt
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # SplitMix64's
            mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(factor)
        return np.searchsorted(edges, (mixed >> np.uint64(11)) / 2.0**53, "right").astype(np.int16)

    chosen = _map(column, part)
    return {name: chosen == names.index(name) for name in fractions}
