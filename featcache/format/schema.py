"""What a cache's values look like: for each leaf, its kind, its dtype and its range of shapes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Optional

import numpy as np

from featcache.format import forms
from featcache.format.chunks.values import DTYPES, Path

MAX_LEAVES = 4096  # dict keys may be data, such as track ids; the leaves past this many go undescribed
NUMERIC = "numeric"  # the kind of numbers or arrays that were stored in several forms, all of which fit one array


class Leaf(NamedTuple):
    """One place in the samples' trees. `low == high` where its shape is fixed; both are None where its rank varies."""

    kind: str
    dtype: str
    low: Optional[tuple[int, ...]]
    high: Optional[tuple[int, ...]]

    @property
    def stacks(self) -> bool:
        """Whether its values all fit one numpy array as they are stored."""
        numeric = self.kind in ("array", "scalar") or (self.kind in ("bool", "int", "float") and self.low == ())
        return numeric and self.low is not None and self.low == self.high and self.dtype not in ("mixed", "bfloat16")

    @property
    def _holds_numbers(self) -> bool:
        is_number = self.kind in ("bool", "int", "float") and self.low == ()  # A huge int is stored as text.
        is_array = self.kind in ("array", "scalar", "list", NUMERIC) and self.low is not None
        return (is_number or is_array) and self.dtype not in ("mixed", "bfloat16")

    def join(self, other: Leaf) -> Leaf:
        joined = self._join_as_stored(other)
        is_regular = "mixed" not in (joined.kind, joined.dtype) and joined.low is not None
        if is_regular or not (self._holds_numbers and other._holds_numbers):
            return joined
        return _join_numbers(self, other) or joined._replace(kind="mixed" if joined.kind == NUMERIC else joined.kind)

    def _join_as_stored(self, other: Leaf) -> Leaf:
        kind = self.kind if self.kind == other.kind else "mixed"
        dtypes = {self.dtype, other.dtype} - {""}
        dtype = "mixed" if len(dtypes) > 1 else "".join(dtypes)
        if not (self.low and self.high and other.low and other.high and len(self.low) == len(other.low)):
            shape = () if self.low == other.low == () else None
            return Leaf(kind, dtype, shape, shape)
        return Leaf(kind, dtype, tuple(map(min, self.low, other.low)), tuple(map(max, self.high, other.high)))


def _join_numbers(first: Leaf, second: Leaf) -> Leaf | None:
    """The form that holds both, as float64 does 0 and 1.5. What is always empty has no say in the dtype or the rank."""
    filled = [leaf for leaf in (first, second) if 0 not in (leaf.high or ())] or [first, second]
    dtypes = [np.dtype(leaf.dtype or "float64") for leaf in filled]
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and all(each.kind != "f" for each in dtypes):  # No integer holds both int64 and uint64.
        return None
    model = max(filled, key=lambda leaf: len(leaf.low or ()))
    low, high = model.low or (), model.high or ()
    for leaf in (first, second):
        if len(leaf.low or ()) == len(low):
            low = tuple(map(min, low, leaf.low or ()))
            high = tuple(map(max, high, leaf.high or ()))
        elif low and 0 in (leaf.high or ()):
            low = (0, *low[1:])
        else:
            return None
    return Leaf(NUMERIC, dtype.name, low, high)


Schema = dict[Path, Leaf]
EMPTY_LIST = Leaf("list", "", (0,), (0,))


def merge(schema: Schema, found: Iterable[tuple[Path, Leaf]]) -> None:
    for path, leaf in found:
        known = schema.get(path)
        if known is None:
            if len(schema) < MAX_LEAVES or len(path) == 1:
                schema[path] = leaf
        elif known != leaf:
            schema[path] = known.join(leaf)


def settle(schema: Schema) -> Schema:
    """Resolve the places that are a leaf in some samples and a container in others."""
    parents = {path[:length] for path in schema for length in range(1, len(path))}
    return {
        path: leaf._replace(kind="mixed") if path in parents else leaf
        for path, leaf in schema.items()
        if not (leaf == EMPTY_LIST and (*path, None) in parents | schema.keys())
    }


def describe(kind: str, dtype: str, low: Optional[Sequence[int]], high: Optional[Sequence[int]]) -> str:
    """A leaf in a few words, such as `float32 [1..7, 4]`."""
    axes = "..."
    if low is not None and high is not None:
        axes = ", ".join(str(least) if least == most else f"{least}..{most}" for least, most in zip(low, high))
    if kind == "array":
        return f"{dtype} [{axes}]"
    if kind == NUMERIC:
        return f"mixed numbers, as {dtype}" + (f" [{axes}]" if axes else "")
    if kind == "list":
        return f"list of {dtype} [{axes}]"
    return dtype if kind == "scalar" else kind


def _is_path(path: object) -> bool:
    """A feature's name, then dict keys, and None for a place in a list."""
    return type(path) is list and forms.fits(path[:1], (str,)) and set(map(type, path)) <= {str, int, type(None)}


_SHAPE = forms.maybe([forms.count])
FORM: forms.Form = [(_is_path, str, frozenset([*DTYPES, "", "mixed"]), _SHAPE, _SHAPE)]


def to_json(schema: Schema) -> list[list[object]]:
    return [[path, *leaf] for path, leaf in schema.items()]


def from_json(rows: list[Any]) -> Schema:
    def shape(axes: list[int] | None) -> tuple[int, ...] | None:
        return None if axes is None else tuple(axes)

    return {tuple(path): Leaf(kind, dtype, shape(low), shape(high)) for path, kind, dtype, low, high in rows}
