"""What a document must look like. A checksum shows that bytes are unchanged, not that a sound writer made them.

A form is a type; a frozenset of the allowed strings; `[form]`, a list of any length; a tuple of forms, a list of
that length; a dict of forms, a dict with those keys; or a function that says whether a value fits.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from featcache.format.chunks.chunk_file import Damage


def expect(value: Any, form: Any) -> None:
    if not fits(value, form):
        raise Damage("is malformed")


def fits(value: Any, form: Any) -> bool:
    kind = type(form)
    if kind is type:
        return type(value) is form
    if kind is frozenset:
        return type(value) is str and value in form
    if kind is list:
        return type(value) is list and all(fits(item, form[0]) for item in value)
    if kind is tuple:
        return type(value) is list and len(value) == len(form) and all(map(fits, value, form))
    if kind is dict:
        return type(value) is dict and value.keys() == form.keys() and all(fits(value[k], form[k]) for k in form)
    return bool(form(value))


def count(value: Any) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def maybe(form: Any) -> Any:
    return lambda value: value is None or fits(value, form)


def mapping(form: Any) -> Any:
    """A dict with any keys."""
    return lambda value: type(value) is dict and all(fits(item, form) for item in value.values())


def column(dtype: str, *shape: int | None) -> Any:
    """An array, by default of one axis. None stands for any length."""
    axes = shape or (None,)
    return lambda value: (
        type(value) is np.ndarray
        and value.dtype == dtype
        and value.ndim == len(axes)
        and all(axis in (None, length) for axis, length in zip(axes, value.shape))
    )
