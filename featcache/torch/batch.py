"""Samples into a batch. A field's form follows from the schema and the caller's choice, never from the batch."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Union

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from featcache.errors import UsageError
from featcache.format.chunks.padding import Arrays, Extents, mask_into, pad_into
from featcache.format.chunks.record_batch import RecordColumn
from featcache.format.schema import NUMERIC
from featcache.torch.collating.convert import (
    NUMBERS,
    as_array,
    as_filler,
    as_tensor,
    conform,
    numbers_as_array,
    with_tensors,
)
from featcache.torch.collating.tokens import warn_of_padded_tokens
from featcache.units import show_closest, show_some

if TYPE_CHECKING:
    from featcache.format.schema import Leaf, Schema

    DType = np.dtype[Any]

Names = Union[str, Iterable[str]]
Axes = Union[int, Sequence[int]]
Fill = Union[float, Mapping[str, float]]
Empty = Callable[[tuple[int, ...], DTypeLike], NDArray[Any]]
Column = Union[list[Any], NDArray[Any], RecordColumn]  # one field of each sample

_UNDESCRIBED = object()  # a step that no path of a schema has
_BOOL = np.dtype(bool)


class _Form(NamedTuple):
    """What the caller chose for a field."""

    kind: str | None = None  # "stack", "pad", "concat" or "keep"; None leaves it to the schema
    axes: Axes | None = None  # the ragged ones, where pad= gives them


class _Field(NamedTuple):
    """One place in the samples' trees, with the choices made for it or for a field that encloses it."""

    path: tuple[Hashable, ...]  # as the schema has it
    name: str  # as the caller writes it
    form: _Form
    fill: float
    named: bool  # whether it has a key, for a mask or offsets to go beside


class _Padding(NamedTuple):
    """How one field's arrays become a batch."""

    name: str
    dtype: DType
    is_bfloat16: bool
    axes: list[int]  # that its mask covers
    filler: float


class _Collated(NamedTuple):
    batch: object
    beside: dict[str, object]  # a mask or offsets, by the suffix of its key


def collate(
    samples: Sequence[Any],
    *,
    stack: Names = (),
    pad: Names | Mapping[str, Axes] = (),
    concat: Names = (),
    keep: Names = (),
    fill: Fill = 0,
) -> Any:
    """One batch of tensors, nested like a sample. B is the number of samples.

    An array that has one shape in the whole cache is stacked: (B, *shape). Any other, `x`, is padded at the end of each
    axis with `fill`, and `x_mask`, (B, *ragged axes), is True on its data. Where the cache cannot say (a plain list of
    samples, a transform) every axis counts as ragged. Numbers become (B,); strings and all else stay lists.

    The keywords name fields ("agents.xy"; a dict's name covers what is in it) that are to take another form:

    - `stack`: no mask; the shapes must agree.
    - `pad`: with a mask; a dict gives each field's ragged axes, counted in one sample.
    - `concat`: joined along axis 0, with `x_offsets`, (B + 1,): sample i is `x[x_offsets[i]:x_offsets[i + 1]]`.
    - `keep`: a list with each sample's value.
    """
    forms: dict[str, Any] = {"stack": stack, "pad": pad, "concat": concat, "keep": keep, "fill": fill}
    transformed, restored = getattr(samples, "transformed", False), getattr(samples, "restored", False)
    return collator_for(getattr(samples, "schema", {}), transformed, restored, np.empty, forms).rows(samples)


def collator_for(schema: Schema, transformed: bool, restored: bool, empty: Empty, forms: dict[str, Any]) -> Collator:
    """`restored` tells that the items have their original dataset's form, and hold what the schema describes."""
    from featcache.torch.collating.restored import RestoredCollator

    return (RestoredCollator if restored else Collator)(schema, transformed and not restored, empty, **forms)


class Collator:
    """`collate` with its options read once. `empty` gives the memory of the batch's arrays."""

    def __init__(
        self,
        schema: Schema,
        transformed: bool,
        empty: Empty = np.empty,
        fill: Fill = 0,
        **forms: Names | Mapping[str, Axes],
    ) -> None:
        self.schema = schema
        self.transformed = transformed
        self.empty = empty
        self.fills = dict(fill) if isinstance(fill, Mapping) else {"": fill}
        self.forms: dict[str, _Form] = {}
        for kind, names in forms.items():
            for name in [names] if isinstance(names, str) else names:
                if name in self.forms:
                    raise UsageError(f"{name!r} is in both {self.forms[name].kind}= and {kind}=. Choose one.")
                axes = names[name] if kind == "pad" and isinstance(names, Mapping) else None
                self.forms[name] = _Form(kind, axes)
        self.parents = {path[:end] for path in schema for end in range(len(path))}
        self.seen = {""}
        self.is_first = True
        # Of arrays as they are stored, by path and structure. The schema and the caller decide these, and no batch.
        self.paddings: dict[tuple[Hashable, ...], _Padding] = {}
        self.root = _Field((), "", self.forms.get("", _Form()), self.fills.get("", 0), named=False)

    def rows(self, samples: Sequence[object]) -> object:
        if isinstance(samples, Mapping) or not len(samples):
            raise UsageError("collate takes a list of one or more samples, such as [ds[0], ds[1]].")
        batch = self._collate(list(samples), self.root).batch
        self._check(batch)
        return batch

    def columns(self, columns: Mapping[str, Column]) -> object:
        """The same batch from `Dataset.columns`."""
        batch = self._dict(columns, self.root)
        self._check(batch)
        return batch

    def _check(self, batch: object) -> None:
        if self.is_first:
            self.is_first = False
            warn_of_padded_tokens(batch, self.fills, is_as_stored=not self.transformed)
        if unknown := [name for name in (*self.forms, *self.fills) if name not in self.seen]:
            close = show_closest(unknown[0], self.seen)
            raise UsageError(
                f"There is no field {show_some(list(map(repr, unknown)))} to collate.{close} The fields are "
                f"{show_some(sorted(self.seen - {''}), limit=30)}."
            )

    def _inner(self, outer: _Field, step: Hashable, label: object, named: bool) -> _Field:
        """The field at one step inside another. It inherits what the caller did not choose for it."""
        name = f"{outer.name}.{label}" if outer.name else str(label)
        self.seen.add(name)
        form = self.forms.get(name, outer.form)
        return _Field((*outer.path, step), name, form, self.fills.get(name, outer.fill), named)

    def _dict(self, columns: Mapping[str, Column], field: _Field) -> dict[str, object]:
        batch = {}
        for key, values in columns.items():
            batch[key], beside = self._member(values, field, key)
            for suffix, value in beside.items():
                other = f"{key}{suffix}"
                while other in columns:
                    other += "_"
                batch[other] = value
        return batch

    def _member(self, column: Column, outer: _Field, key: str) -> _Collated:
        """One entry of a dict. Stored arrays that were padded before are padded in the same way."""
        if type(column) is RecordColumn and (arrays := column.arrays()) is not None:
            padding = self.paddings.get((*outer.path, key, column.structure))
            if padding:
                return self._padded(arrays, arrays.extents, padding)
        return self._collate(column, self._inner(outer, key, key, named=True))

    def _collate(self, column: Column, field: _Field) -> _Collated:
        kind = field.form.kind
        if isinstance(column, RecordColumn):
            return self._records(column, field)
        if not isinstance(column, np.ndarray):
            values = column
        elif kind is None or kind == "stack" or (column.ndim == 1 and kind != "keep"):
            return _Collated(as_tensor(column), {})  # already stacked by Dataset.columns
        else:
            values = list(column) if column.ndim > 1 else column.tolist()

        first = values[0]
        if kind == "keep" or (kind is None and self._stays_a_list(first, field)):
            return self._kept(values, field)
        if isinstance(first, Mapping):
            return self._dicts(values, field)
        if isinstance(first, tuple):
            return self._tuples(values, field)
        leaf = self.schema.get(field.path)
        if leaf and leaf.kind == NUMERIC and not self.transformed:
            conformed = conform(values, leaf, field.name)
            return self._arrays(conformed, conformed, field)
        types = set(map(type, values))
        if all(issubclass(each, NUMBERS) for each in types):
            numbers = numbers_as_array(values, types)
            return self._kept(values, field) if numbers is None else _Collated(as_tensor(numbers), {})
        if types == {np.ndarray} and first.dtype.kind in "biufc":
            return self._arrays(values, values, field)
        arrays = [array for array in map(as_array, values) if array is not None]
        if len(arrays) == len(values):
            return self._arrays(arrays, values, field)
        if any(array.size for array in arrays):
            raise _misfit(field.name, "types", (type(value).__name__ for value in values))
        return self._kept(values, field)

    def _kept(self, values: Sequence[object], field: _Field) -> _Collated:
        is_named = field.name in self.forms or (field.name and field.name in self.fills)
        if is_named and field.form.kind != "keep":
            warnings.warn(
                f"{field.name!r} stays a list, so {field.form.kind or 'fill'}= does nothing to it. That takes an array "
                "or a flat list of numbers in every sample. Make it one in the job or in a transform, as by np.array.",
                stacklevel=1,
            )
        return _Collated([with_tensors(value) for value in values], {})

    def _records(self, column: RecordColumn, field: _Field) -> _Collated:
        """What `_collate` makes of the column's values, but without making those where it can be helped."""
        leaf = self.schema.get(field.path)
        if field.form.kind != "keep" and not _irregular(leaf):
            if column.structure[0] == "dict":
                return _Collated(self._dict(column.fields(), field), {})
            arrays = column.arrays()
            if arrays is not None and leaf and leaf.kind != NUMERIC and field.path not in self.parents:
                if field.form.kind == "concat":
                    return self._concat(list(arrays), arrays.dtype, False, field)
                padding = self._padding(field, arrays.extents, arrays.dtype, False)
                self.paddings[(*field.path, column.structure)] = padding
                return self._padded(arrays, arrays.extents, padding)
        return self._collate(column.values(), field)

    def _stays_a_list(self, first: object, field: _Field) -> bool:
        """The schema tells a list of strings or arrays, or a field that may be None, where this batch does not."""
        is_container = isinstance(first, list) and field.path in self.parents and not self.transformed
        return is_container or _irregular(self.schema.get(field.path))

    def _dicts(self, values: list[Any], field: _Field) -> _Collated:
        keys = values[0].keys()
        if not all(isinstance(value, Mapping) and value.keys() == keys for value in values):
            found = (sorted(map(str, value)) if isinstance(value, Mapping) else value for value in values)
            raise _misfit(field.name, "keys", found)
        return _Collated(self._dict({key: [value[key] for value in values] for key in values[0]}, field), {})

    def _tuples(self, values: list[Any], field: _Field) -> _Collated:
        first = values[0]
        if not all(isinstance(value, tuple) and len(value) == len(first) for value in values):
            raise _misfit(field.name, "lengths", (len(value) if isinstance(value, tuple) else None for value in values))
        step = self._step_into(field)
        parts = [
            self._collate(list(column), self._inner(field, step, place, field.named))
            for place, column in enumerate(zip(*values))
        ]
        make = getattr(first, "_make", tuple)
        suffixes = dict.fromkeys(suffix for part in parts for suffix in part.beside)
        return _Collated(
            make(part.batch for part in parts),
            {suffix: tuple(part.beside.get(suffix) for part in parts) for suffix in suffixes},
        )

    def _step_into(self, field: _Field) -> Hashable:
        """The schema has one entry for all places of a tuple. If they are unlike, it says nothing about any of them."""
        leaf = self.schema.get((*field.path, None))
        return _UNDESCRIBED if _irregular(leaf) or (leaf and leaf.kind == NUMERIC) else None

    def _arrays(self, arrays: list[NDArray[Any]], values: Sequence[object], field: _Field) -> _Collated:
        """`arrays` are the samples' `values`, which may be lists, numbers or tensors too."""
        if not field.named:
            if field.form.kind not in (None, "stack"):
                raise UsageError(
                    f"{field.form.kind}= needs a key to put a mask or offsets beside. Make each sample a dict."
                )
            field = field._replace(form=_Form("stack"))
        # An empty array made without care, like np.array([]), has no say in the rank or the dtype.
        place = next((place for place, array in enumerate(arrays) if array.size), 0)
        model = values[place]
        leaf = self.schema.get(field.path)
        may_widen = isinstance(model, (list, *NUMBERS)) or (leaf is not None and leaf.kind == NUMERIC)
        arrays, dtype = _alike(arrays, arrays[place], may_widen, field.name)
        if isinstance(model, list) and leaf and leaf.kind == "list" and not self.transformed:
            dtype = np.dtype(leaf.dtype if leaf.dtype not in ("", "mixed") else "float64")  # An empty list has none.
        is_bfloat16 = isinstance(model, torch.Tensor) and model.dtype == torch.bfloat16
        if field.form.kind == "concat" and arrays[place].ndim:
            return self._concat(arrays, dtype, is_bfloat16, field)
        return self._pad(arrays, dtype, is_bfloat16, field)

    def _concat(self, arrays: list[NDArray[Any]], dtype: DType, is_bfloat16: bool, field: _Field) -> _Collated:
        filled = [array for array in arrays if len(array)] or arrays[:1]
        if any(array.shape[1:] != filled[0].shape[1:] for array in filled):
            raise _misfit(field.name, "shapes beyond axis 0", (array.shape for array in filled), "pad")
        offsets = np.append(0, np.cumsum(list(map(len, arrays)), dtype=np.int64))
        out = self.empty((int(offsets[-1]), *filled[0].shape[1:]), dtype)
        np.concatenate(filled, out=out, casting="unsafe")
        return _Collated(as_tensor(out, is_bfloat16), {"_offsets": as_tensor(offsets)})

    def _pad(self, arrays: list[NDArray[Any]], dtype: DType, is_bfloat16: bool, field: _Field) -> _Collated:
        extents = Extents.of(arrays)
        return self._padded(arrays, extents, self._padding(field, extents, dtype, is_bfloat16))

    def _padding(self, field: _Field, extents: Extents, dtype: DType, is_bfloat16: bool) -> _Padding:
        axes = self._masked_axes(field, extents.longest, extents.varying)
        filler = as_filler(field.fill, field.name, dtype, is_bfloat16) if axes else 0
        return _Padding(field.name, dtype, is_bfloat16, axes, filler)

    def _padded(self, arrays: Arrays, extents: Extents, padding: _Padding) -> _Collated:
        """With no axis to mask, this is a plain stack."""
        name, dtype, is_bfloat16, axes, filler = padding
        count, longest, varying = len(arrays), extents.longest, extents.varying
        if varying != axes and not set(varying) <= set(axes):
            raise _misfit(name, "shapes", (array.shape for array in arrays), "pad")
        out = self.empty((count, *longest), dtype)
        pad_into(out, arrays, varying, filler)
        if not axes:
            return _Collated(as_tensor(out, is_bfloat16), {})
        mask = self.empty((count, *map(longest.__getitem__, axes)), _BOOL)
        mask_into(mask, extents, axes)
        return _Collated(as_tensor(out, is_bfloat16), {"_mask": torch.from_numpy(mask)})

    def _masked_axes(self, field: _Field, longest: list[int], varying: list[int]) -> list[int]:
        kind, given = field.form
        rank = len(longest)
        if kind == "stack" or not rank:
            return []
        if given is None:
            ragged = self._ragged(self.schema.get(field.path), longest, varying)
            return list(range(rank)) if kind == "pad" and not ragged else ragged
        axes = np.ravel(given).tolist()
        if not all(isinstance(axis, int) and -rank <= axis < rank for axis in axes):
            advice = "Count them from 0, without the batch's axis."
            raise UsageError(f"pad= gives {field.name!r} the axes {given!r}, but one sample has {rank} axes. {advice}")
        return sorted({axis % rank for axis in axes})

    def _ragged(self, leaf: Leaf | None, longest: list[int], varying: list[int]) -> list[int]:
        """The axes that a mask must cover in every batch."""
        every = list(range(len(longest)))
        if leaf is None or leaf.low is None or leaf.high is None or len(leaf.low) != len(longest):
            return every
        stored = [axis for axis in every if leaf.low[axis] != leaf.high[axis]]
        if not self.transformed:
            return stored
        # A transform that leaves the fixed axes alone, as most do, leaves the mask as validation has it.
        untouched = all(axis in stored or (longest[axis] == leaf.low[axis] and axis not in varying) for axis in every)
        return stored if stored and untouched else every


def _alike(
    arrays: list[NDArray[Any]], model: NDArray[Any], may_widen: bool, name: str
) -> tuple[list[NDArray[Any]], DType]:
    """The arrays with the model's rank, and the batch's dtype. Those of Python numbers, say, `may_widen`."""
    dtype = model.dtype
    if len({array.dtype for array in arrays}) == 1 and len({array.ndim for array in arrays}) == 1:
        return arrays, dtype
    full = [array for array in arrays if array.size]
    if any(array.ndim != model.ndim for array in full):
        raise _misfit(name, "ranks", (array.shape for array in full))
    if may_widen:
        dtype = np.result_type(dtype, *{array.dtype for array in full})
    elif any(array.dtype != dtype for array in full):
        raise _misfit(name, "dtypes", (array.dtype for array in full))
    nothing = np.empty((0, *model.shape[1:]), dtype)
    return [array if array.ndim == model.ndim else nothing for array in arrays], dtype


def _irregular(leaf: Leaf | None) -> bool:
    return leaf is not None and (leaf.kind in ("mixed", "none") or leaf.low is None or leaf.dtype == "mixed")


def _misfit(name: str, what: str, found: Iterable[object], form: str = "keep") -> UsageError:
    choice = f"pad=[{name!r}], with no axes" if form == "pad" else f"{form}=[{name!r}]"
    fix = f"Give collate or loader {choice}" if name else "Give every sample the same structure, in a dict"
    shown = show_some(list(dict.fromkeys(map(str, found))), limit=3)
    return UsageError(f"The samples' {what} differ{f' in {name!r}' if name else ''}: {shown}. {fix}.")
