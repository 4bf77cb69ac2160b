"""The few of Arrow's functions that every build calls.

`array.take` and its kin import `pyarrow.compute`, which wraps and documents hundreds of functions. That is a tenth of
a short build's time, so these go to the module below it.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import pyarrow as pa

Data = TypeVar("Data")  # an array or a table


@cache
def _compute() -> ModuleType:
    try:
        return import_module("pyarrow._compute")
    except ImportError:  # it is private, but all that is used here is public in the other
        return import_module("pyarrow.compute")


def take(data: Data, places: pa.Array) -> Data:
    taken: Data = _compute().call_function("take", [data, places])
    return taken


def cast(array: pa.Array, to: pa.DataType, *, safe: bool = True) -> pa.Array:
    options = _compute().CastOptions
    return _compute().call_function("cast", [array], options.safe(to) if safe else options.unsafe(to))


def index_in(values: pa.Array, among: pa.Array) -> pa.Array:
    """The place of each value, or null."""
    return _compute().call_function("index_in", [values], _compute().SetLookupOptions(among))
