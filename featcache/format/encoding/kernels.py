"""The few of Arrow's functions that every build calls.

`array.take` and its kin import `pyarrow.compute`, which wraps and documents hundreds of functions. That is a tenth of
a short build's time, so these go to the module below it.
"""

from __future__ import annotations

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import pyarrow as pa

Data = TypeVar("Data")  # an array or a table


@cache
def _compute() -> ModuleType:
    try:
        return import_module("pyarrow._compute")
    except ImportError:  # it is private, but all that is used here is public in the other
        return import_module("pyarrow.compute")


def _call(name: str, arguments: list[object], options: object = None) -> Any:
    return _compute().call_function(name, arguments, options, shared_pool())


def shared_pool() -> pa.MemoryPool:
    """Arrow's default one neither takes the memory that numpy has freed, nor gives its own back."""
    import pyarrow as pa

    return pa.system_memory_pool()


def take(data: Data, places: pa.Array) -> Data:
    taken: Data = _call("take", [data, places])
    return taken


def cast(array: pa.Array, to: pa.DataType, *, safe: bool = True) -> pa.Array:
    options = _compute().CastOptions
    return _call("cast", [array], options.safe(to) if safe else options.unsafe(to))


def index_in(values: pa.Array, among: pa.Array) -> pa.Array:
    """The place of each value, or null."""
    return _call("index_in", [values], _compute().SetLookupOptions(among))
