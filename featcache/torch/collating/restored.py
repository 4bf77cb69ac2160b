"""Batches of items that have their original dataset's form, as torch's default collate would make them."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from featcache.format.chunks.record_batch import RecordColumn
from featcache.format.chunks.values import fields_of
from featcache.torch.batch import Collator, Column, _Collated, _Field, _irregular, _misfit
from featcache.torch.collating.convert import NUMBERS


class RestoredCollator(Collator):
    def _collate(self, column: Column, field: _Field) -> _Collated:
        values = column.values() if isinstance(column, RecordColumn) else list(column)
        first = values[0]
        has_features = isinstance(first, (tuple, Mapping)) or fields_of(first) is not None
        if field is self.root and not has_features:  # it is the one feature
            field = field._replace(path=next(iter(self.schema), (None,))[:1])
        if field.form.kind == "keep" or _irregular(self.schema.get(field.path)):
            return super()._collate(values, field)
        if fields_of(first) is not None:
            return self._dataclasses(values, field)
        if isinstance(first, tuple) or (isinstance(first, list) and not self._is_an_array(values, field)):
            return self._sequences(values, field)
        return super()._collate(values, field)

    def _is_an_array(self, values: list[Any], field: _Field) -> bool:
        """A list of numbers counts as one where torch could not batch it, or where the caller has chosen a form."""
        leaf = self.schema.get(field.path)
        if field.form.kind is not None:
            return all(isinstance(each, NUMBERS) for value in values for each in value[:1])
        return leaf is not None and leaf.low != leaf.high

    def _sequences(self, values: list[Any], field: _Field) -> _Collated:
        first = values[0]
        if not all(isinstance(value, (tuple, list)) and len(value) == len(first) for value in values):
            lengths = (len(value) if isinstance(value, (tuple, list)) else None for value in values)
            are_numbers = isinstance(first, list) and any(isinstance(each, NUMBERS) for each in first[:1])
            raise _misfit(field.name, "lengths", lengths, "pad" if are_numbers else "keep")
        labels = getattr(first, "_fields", range(len(first)))
        steps = [self._step_into(field) if field.path else str(place) for place in range(len(first))]
        batches = [
            self._collate(list(column), self._inner(field, step, label, named=False)).batch
            for step, label, column in zip(steps, labels, zip(*values))
        ]
        return _Collated(getattr(first, "_make", list)(batches), {})

    def _dataclasses(self, values: list[object], field: _Field) -> _Collated:
        if len(set(map(type, values))) > 1:
            raise _misfit(field.name, "types", (type(value).__name__ for value in values))
        batch = copy.copy(values[0])  # its __init__ may check or convert what it is given
        for name in {**(fields_of(batch) or {}), **getattr(batch, "__dict__", {})}:
            column = [getattr(value, name) for value in values]
            object.__setattr__(batch, name, self._collate(column, self._inner(field, name, name, named=False)).batch)
        return _Collated(batch, {})

    def _arrays(self, arrays: list[NDArray[Any]], values: Sequence[object], field: _Field) -> _Collated:
        if field.named or field.form.kind not in (None, "pad"):
            return super()._arrays(arrays, values, field)
        is_asked_for = field.form.kind == "pad" or field.fill or (field.name and field.name in self.fills)
        if not is_asked_for and len({array.shape for array in arrays}) > 1:
            warnings.warn(
                f"The items' shapes differ{f' in {field.name!r}' if field.name else ''}, so they are padded with 0. "
                f"There is no mask, since only a dict has a place for one. Give the loader pad=[{field.name!r}] to "
                "accept that, or fill= to pad with another value. For batches with masks, use fc.open(path).",
                stacklevel=1,
            )
        return _Collated(super()._arrays(arrays, values, field._replace(named=True)).batch, {})
