"""What a document must look like. A checksum shows that bytes are unchanged, not that a sound writer made them.

A form is a type; a frozenset of the allowed strings; `[form]`, a list of any length; a tuple of forms, a list of
that length; a dict of forms, a dict with those keys; or a function that says whether a value fits.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Union

import numpy as np

from featcache.format.chunks.chunk_file import Damage

Check = Callable[[object], object]
Form = Union[type, frozenset[str], Sequence["Form"], Mapping[str, "Form"], Check]


def expect(value: object, form: Form) -> None:
    if not fits(value, form):
        raise Damage("is malformed")


def fits(value: object, form: Form) -> bool:
    if isinstance(form, type):
        return type(value) is form
    if callable(form):
        return bool(form(value))
    if isinstance(form, frozenset):
        return type(value) is str and value in form
    if isinstance(form, list):
        return type(value) is list and all(fits(item, form[0]) for item in value)
    if isinstance(form, tuple):
        return type(value) is list and len(value) == len(form) and all(map(fits, value, form))
    assert isinstance(form, dict)
    return type(value) is dict and value.keys() == form.keys() and all(fits(value[key], form[key]) for key in form)


def count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def maybe(form: Form) -> Check:
    return lambda value: value is None or fits(value, form)


def with_optional(required: Mapping[str, Form], optional: Mapping[str, Form]) -> Check:
    """A dict that may lack the `optional` keys."""
    return lambda value: (
        type(value) is dict and fits(value, {**required, **{key: optional[key] for key in optional.keys() & value}})
    )


def mapping(form: Form) -> Check:
    """A dict with any keys."""
    return lambda value: type(value) is dict and all(fits(item, form) for item in value.values())


def column(dtype: str, *shape: int | None) -> Check:
    """An array, by default of one axis. None stands for any length."""
    axes = shape or (None,)
    return lambda value: (
        type(value) is np.ndarray
        and value.dtype == dtype
        and value.ndim == len(axes)
        and all(axis in (None, length) for axis, length in zip(axes, value.shape))
    )
