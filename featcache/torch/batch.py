"""Samples into a batch. A field's form follows from the schema and the caller's choice, never from the batch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable, Union

import numpy as np
import torch
from numpy.typing import NDArray

from featcache.errors import UsageError
from featcache.units import show_some

Names = Union[str, Iterable[str]]
Empty = Callable[[tuple[int, ...], Any], NDArray[Any]]
Path = tuple[Any, ...]
# A field's batch, and what goes beside it, by the suffix of its key.
Field = tuple[Any, dict[str, Any]]

_NUMBERS = (bool, int, float, np.number, np.bool_)
_LONG_ROW = 16 << 10  # Below this many bytes, writing a row twice costs less than a second call for its padding.
# torch has had the wide unsigned types since 2.3.
_WIDER = {} if hasattr(torch, "uint16") else {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}


def collate(
    samples: Sequence[Any],
    *,
    stack: Names = (),
    pad: Names | Mapping[str, int | Sequence[int]] = (),
    concat: Names = (),
    keep: Names = (),
    fill: float | Mapping[str, float] = 0,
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
    schema, transformed = getattr(samples, "schema", {}), getattr(samples, "transformed", False)
    return Collator(schema, transformed, stack=stack, pad=pad, concat=concat, keep=keep, fill=fill).rows(samples)


class Collator:
    """`collate` with its options read once. `empty` gives the memory of the batch's arrays."""

    def __init__(
        self, schema: Mapping[Path, Any], transformed: bool, empty: Empty = np.empty, fill: Any = 0, **forms: Any
    ) -> None:
        self.schema, self.transformed, self.empty = schema, transformed, empty
        self.fills = dict(fill) if isinstance(fill, Mapping) else {"": fill}
        self.forms: dict[str, tuple[str, Any]] = {}
        for form, names in forms.items():
            for name in [names] if isinstance(names, str) else names:
                if name in self.forms:
                    raise UsageError(f"{name!r} is in both {self.forms[name][0]}= and {form}=. Choose one.")
                self.forms[name] = form, names[name] if form == "pad" and isinstance(names, Mapping) else None
        self.parents = {path[:end] for path in schema for end in range(len(path))}
        self.seen = {""}

    def rows(self, samples: Sequence[Any]) -> Any:
        if isinstance(samples, Mapping) or not len(samples):
            raise UsageError("collate takes a list of one or more samples, such as [ds[0], ds[1]].")
        return self._checked(self._field(list(samples), (), "", None, 0, named=False)[0])

    def columns(self, columns: Mapping[str, Any]) -> Any:
        """The same batch from `Dataset.columns`."""
        return self._checked(self._dict(columns, (), "", self.forms.get(""), self.fills.get("", 0)))

    def _checked(self, batch: Any) -> Any:
        if unknown := [repr(name) for name in (*self.forms, *self.fills) if name not in self.seen]:
            raise UsageError(
                f"There is no field {show_some(unknown)} to collate. The fields are "
                f"{show_some(sorted(self.seen - {''}), limit=30)}."
            )
        return batch

    def _dict(self, columns: Mapping[Any, Any], path: Path, name: str, form: Any, fill: Any) -> dict[Any, Any]:
        batch = {}
        for key, values in columns.items():
            batch[key], beside = self._field(values, (*path, key), f"{name}.{key}" if name else str(key), form, fill)
            for suffix, value in beside.items():
                other = f"{key}{suffix}"
                while other in columns:
                    other += "_"
                batch[other] = value
        return batch

    def _field(self, values: Any, path: Path, name: str, form: Any, fill: Any, named: bool = True) -> Field:
        """`form` and `fill` come from the enclosing fields. Only a `named` field has a key for a mask to go beside."""
        self.seen.add(name)
        form, fill = self.forms.get(name, form), self.fills.get(name, fill)
        if isinstance(values, np.ndarray):  # already stacked by Dataset.columns
            if form is None or form[0] == "stack" or (values.ndim == 1 and form[0] != "keep"):
                return _tensor(values), {}
            values = list(values) if values.ndim > 1 else values.tolist()
        first, leaf = values[0], self.schema.get(path)
        # The schema tells a list of strings or arrays, or a field that may be None, where this batch does not.
        listed = isinstance(first, list) and path in self.parents and not self.transformed
        if form[0] == "keep" if form else listed or _irregular(leaf):
            return [_tensors(value) for value in values], {}
        if isinstance(first, (Mapping, tuple)):
            return self._nested(values, path, name, form, fill, named)
        kinds = set(map(type, values))
        if all(issubclass(kind, _NUMBERS) for kind in kinds):
            return _tensor(np.array(values)), {}
        plain = kinds == {np.ndarray} and first.dtype.kind in "biufc"
        arrays = values if plain else [_array(value) for value in values]
        if plain or all(array is not None for array in arrays):
            if not named and form and form[0] != "stack":
                raise UsageError(f"{form[0]}= needs a key to put a mask or offsets beside. Make each sample a dict.")
            return self._arrays(arrays, values, leaf, name, form if named else ("stack", None), fill)
        if any(array is not None and array.size for array in arrays):
            raise _misfit(name, "types", (type(value).__name__ for value in values))
        return [_tensors(value) for value in values], {}

    def _nested(self, values: list[Any], path: Path, name: str, form: Any, fill: Any, named: bool) -> Field:
        first = values[0]
        if isinstance(first, Mapping):
            if not all(isinstance(value, Mapping) and value.keys() == first.keys() for value in values):
                raise _misfit(name, "keys", (sorted(map(str, v)) if isinstance(v, Mapping) else v for v in values))
            return self._dict({key: [value[key] for value in values] for key in first}, path, name, form, fill), {}
        if not all(isinstance(value, tuple) and len(value) == len(first) for value in values):
            raise _misfit(name, "lengths", (len(value) if isinstance(value, tuple) else None for value in values))
        # The schema has one entry for all places of a tuple. If they are unlike, it says nothing about any of them.
        inner = (*path, ... if _irregular(self.schema.get((*path, None))) else None)
        parts = [
            self._field(list(column), inner, f"{name}.{place}" if name else str(place), form, fill, named)
            for place, column in enumerate(zip(*values))
        ]
        make = getattr(first, "_make", tuple)
        suffixes = dict.fromkeys(suffix for _, beside in parts for suffix in beside)
        return make(part for part, _ in parts), {s: tuple(beside.get(s) for _, beside in parts) for s in suffixes}

    def _arrays(self, arrays: list[Any], values: list[Any], leaf: Any, name: str, form: Any, fill: Any) -> Field:
        # An empty array made without care, like np.array([]), has no say in the rank or the dtype.
        model = next((place for place, array in enumerate(arrays) if array.size), 0)
        rank, dtype = arrays[model].ndim, arrays[model].dtype
        if len({array.dtype for array in arrays}) > 1 or len({array.ndim for array in arrays}) > 1:
            full = [array for array in arrays if array.size]
            if any(array.ndim != rank for array in full):
                raise _misfit(name, "ranks", (array.shape for array in full))
            if isinstance(values[model], (list, *_NUMBERS)):
                dtype = np.result_type(dtype, *{array.dtype for array in full})
            elif any(array.dtype != dtype for array in full):
                raise _misfit(name, "dtypes", (array.dtype for array in full))
            nothing = np.empty((0, *arrays[model].shape[1:]), dtype)
            arrays = [array if array.ndim == rank else nothing for array in arrays]
        if isinstance(values[model], list) and leaf and leaf.kind == "list" and not self.transformed:
            dtype = np.dtype(leaf.dtype if leaf.dtype not in ("", "mixed") else "float64")  # An empty list has none.
        brain = isinstance(values[model], torch.Tensor) and values[model].dtype == torch.bfloat16
        lengths = list(zip(*[array.shape for array in arrays]))  # by axis, then by sample
        varying = [axis for axis, along in enumerate(lengths) if along.count(along[0]) != len(along)]
        longest = tuple(max(along) if axis in varying else along[0] for axis, along in enumerate(lengths))
        kind, axes = form or (None, None)

        if kind == "concat" and rank:
            filled = [array for array in arrays if len(array)] or arrays[:1]
            if any(array.shape[1:] != filled[0].shape[1:] for array in filled):
                raise _misfit(name, "shapes beyond axis 0", (array.shape for array in filled), "pad")
            offsets = np.append(0, np.cumsum(lengths[0], dtype=np.int64))
            out = self.empty((int(offsets[-1]), *filled[0].shape[1:]), dtype)
            np.concatenate(filled, out=out, casting="unsafe")
            return _tensor(out, brain), {"_offsets": _tensor(offsets)}

        if kind == "stack" or not rank:
            axes = []
        elif axes is None:
            axes = self._ragged(leaf, longest, varying) or (list(range(rank)) if kind == "pad" else [])
        elif all(isinstance(axis, int) and -rank <= axis < rank for axis in np.ravel(axes).tolist()):
            axes = sorted({axis % rank for axis in np.ravel(axes).tolist()})
        else:
            raise UsageError(f"pad= gives {name!r} the axes {axes!r}, but one sample of it has {rank} axes.")
        if not set(varying) <= set(axes):
            raise _misfit(name, "shapes", (array.shape for array in arrays), "pad")

        out = self.empty((len(arrays), *longest), dtype)
        _copy(arrays, out, varying, _filler(fill, dtype, brain, name) if axes else 0)
        return _tensor(out, brain), {"_mask": _tensor(self._mask([lengths[axis] for axis in axes]))} if axes else {}

    def _ragged(self, leaf: Any, longest: tuple[int, ...], varying: list[int]) -> list[int]:
        """The axes that a mask must cover in every batch."""
        every = list(range(len(longest)))
        if leaf is None or leaf.low is None or len(leaf.low) != len(longest):
            return every
        stored = [axis for axis in every if leaf.low[axis] != leaf.high[axis]]
        if not self.transformed:
            return stored
        # A transform that leaves the fixed axes alone, as most do, leaves the mask as validation has it.
        untouched = all(axis in stored or (longest[axis] == leaf.low[axis] and axis not in varying) for axis in every)
        return stored if stored and untouched else every

    def _mask(self, lengths: list[tuple[int, ...]]) -> NDArray[Any]:
        """(B, *longest) from each ragged axis's B lengths."""
        longest = list(map(max, lengths))
        mask = self.empty((len(lengths[0]), *longest), np.bool_)
        if len(longest) == 1:
            narrow = np.min_scalar_type(longest[0])  # Narrow numbers are compared many at a time.
            np.less(np.arange(longest[0], dtype=narrow), np.array(lengths[0], narrow)[:, None], out=mask)
            return mask
        mask[...] = whole = list(map(min, lengths)) == longest
        for place, shape in enumerate(() if whole else zip(*lengths)):
            mask[place][tuple(map(slice, shape))] = True
        return mask


def _copy(arrays: list[NDArray[Any]], out: NDArray[Any], varying: list[int], filler: Any) -> None:
    """Put each array at the start of its row of `out`, and `filler` in the rest."""
    if not varying:
        for place, array in enumerate(arrays):
            out[place] = array
    elif varying == [0] and out[0].nbytes >= _LONG_ROW:
        for row, array in zip(out, arrays):
            row[: len(array)], row[len(array) :] = array, filler
    else:
        (out if filler else out.view(np.uint8)).fill(filler or 0)  # Bytes are filled by memset.
        if varying == [0]:
            for place, array in enumerate(arrays):
                out[place, : len(array)] = array
        else:
            for row, array in zip(out, arrays):
                row[tuple(map(slice, array.shape))] = array


def _irregular(leaf: Any) -> bool:
    return leaf is not None and (leaf.kind in ("mixed", "none") or leaf.low is None or leaf.dtype == "mixed")


def _array(value: Any) -> Any:
    """An array, a tensor, a number or a list of numbers as an array, and bfloat16 as its bits. Else None."""
    if isinstance(value, np.ndarray):
        return value if value.dtype.kind in "biufc" else None
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.view(torch.int16) if value.dtype == torch.bfloat16 else value).numpy()
    kinds = set(map(type, value)) if isinstance(value, list) else {type(value)}
    return _array(np.array(value)) if all(issubclass(kind, _NUMBERS) for kind in kinds) else None


def _tensor(array: NDArray[Any], brain: bool = False) -> Any:
    if array.dtype.kind == "O":  # Python ints beyond 64 bits
        return array.tolist()
    if _WIDER and array.dtype.name in _WIDER:
        array = array.astype(_WIDER[array.dtype.name])
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if brain else tensor


def _tensors(value: Any) -> Any:
    """One sample's value as it is, but for its arrays, which become tensors that a trainer can move."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return _tensor(np.require(value, requirements=["C", "W"]))
    if type(value) is dict:
        return {key: _tensors(item) for key, item in value.items()}
    return type(value)(map(_tensors, value)) if type(value) in (list, tuple) else value


def _filler(fill: Any, dtype: Any, brain: bool, name: str) -> Any:
    if not isinstance(fill, _NUMBERS):
        raise UsageError(f"fill is {fill!r}. Give a number, or a dict from fields' names to numbers.")
    if brain:
        return _array(torch.tensor(fill, dtype=torch.bfloat16))
    if fill and dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        if not low <= fill <= high or float(fill) % 1:
            raise UsageError(f"{name!r} is {dtype}, which cannot hold {fill!r}. Give fill= a dict by field name.")
    return fill


def _misfit(name: str, what: str, found: Iterable[Any], form: str = "keep") -> UsageError:
    fix = f"Give collate or loader {form}=[{name!r}]" if name else "Give every sample the same structure, in a dict"
    shown = show_some(list(dict.fromkeys(map(str, found))), limit=3)
    return UsageError(f"The samples' {what} differ{f' in {name!r}' if name else ''}: {shown}. {fix}.")
