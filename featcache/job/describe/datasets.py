"""What a map-style dataset's attributes tell of its rows."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from types import FunctionType
from typing import Any, NamedTuple

from featcache.format.manifest import UNSEEN
from featcache.job.describe.checksums import hashed
from featcache.job.describe.objects import SCALARS, attributes_of, is_code, is_plumbing, package_of

SPREAD = 1000  # rows that are looked at
_DEPTH = 6
_PARTS = 64  # of a container that is looked into, as a list of datasets is
_ELEMENTS = 16  # of one row's array


def length_of(dataset: Any) -> int:
    """The `len` of a streaming dataset is one rank's share, but its indices run over all samples."""
    names = {f"{cls.__module__.partition('.')[0]}.{cls.__name__}" for cls in type(dataset).__mro__}
    if "streaming.StreamingDataset" in names:
        return int(dataset.num_samples)
    if "litdata.StreamingDataset" in names:
        dataset[0]  # it opens its index on first use
        return len(dataset.cache)
    return len(dataset)


def is_dataset(value: object) -> bool:
    """One of torch's, whose attributes are as plain as those of a user's own class."""
    return any(cls.__name__ == "Dataset" and cls.__module__.startswith("torch.") for cls in type(value).__mro__)


def holds_datasets(value: object) -> bool:
    return isinstance(value, (list, tuple)) and 0 < len(value) <= _PARTS and all(map(is_dataset, value))


class Insides(NamedTuple):
    columns: list[list[object]]  # of each value that has an entry for every row, some entries, spread evenly
    texts: list[str]  # the other text
    parts: list[object]  # the datasets that it puts end to end


def insides_of(dataset: object, first: int | None = None) -> Insides:
    """With `first`, as if it had only so many rows."""
    length = length_of(dataset)
    found = Insides([], [], [])
    seen: set[int] = set()

    def visit(value: Any, lengths: frozenset[int], depth: int) -> None:
        if isinstance(value, (str, os.PathLike)):
            found.texts.append(str(value))
        if isinstance(value, (*SCALARS, os.PathLike)) or id(value) in seen or depth > _DEPTH:
            return
        seen.add(id(value))
        with suppress(Exception):  # any object may resist, and then tells nothing
            if is_code(value) or is_plumbing(value):
                return
            if _is_column(value) and (not depth or len(value) in lengths) and not holds_datasets(value):
                found.columns.append(_spread(value, first if first and len(value) == length else len(value)))
                return
            found.parts.extend(value if holds_datasets(value) else ())
            outer: Iterable[object] = ()  # looked at last, so that one which resists hides no attribute
            if isinstance(value, (dict, list, tuple)):
                parts = list(islice(value.values() if isinstance(value, dict) else value, _PARTS))
            else:
                parts = [part for _, part in sorted(attributes_of(value).items())]
                if hasattr(value, "__getitem__") and hasattr(value, "__len__"):  # it may wrap a longer one
                    lengths |= {length_of(value)}
                    outer = (each for each in _used_from_outside(type(value)) if not is_code(each) and _is_column(each))
            for part in chain(parts, outer):
                visit(part, lengths, depth + 1)

    visit(dataset, frozenset(), 0)
    return found


def _used_from_outside(cls: type) -> Iterator[object]:
    """The globals, class attributes and enclosing variables that its `__len__` and `__getitem__` name."""
    for name in ("__len__", "__getitem__"):
        function = inspect.unwrap(getattr(cls, name))
        if isinstance(function, FunctionType):
            for used in function.__code__.co_names:
                yield function.__globals__.get(used)
                yield inspect.getattr_static(cls, used, None)
            for cell in function.__closure__ or ():
                with suppress(ValueError):  # it is empty
                    yield cell.cell_contents


def _is_column(value: object) -> bool:
    is_table = package_of(value) in ("pandas", "pyarrow", "polars") and hasattr(value, "__len__")
    is_array = hasattr(value, "__array__") and len(getattr(value, "shape", ())) > 0 and not hasattr(value, "chunks")
    return isinstance(value, (list, tuple, range)) or is_table or is_array or _is_hugging_faces(value)


def _is_hugging_faces(value: object) -> bool:
    return package_of(value) == "datasets" and hasattr(value, "_fingerprint")


def _spread(column: Any, end: int) -> list[object]:
    step = max(1, -(-end // SPREAD))
    if _is_hugging_faces(column):
        # Its rows may be whole images, and it reads a few at a time slowly.
        return list(column.with_format("arrow")[: end : -(-end // _PARTS)].to_pylist())
    if package_of(column) == "pandas":
        return list(getattr(column, "iloc", column)[:end:step].to_numpy().tolist())
    some = column[:end:step]
    if hasattr(some, "to_pylist"):
        return list(some.to_pylist())
    return list(some.rows() if hasattr(some, "rows") else some)


def leaves_of(entry: object, depth: int = 0) -> Iterator[object]:
    """Of one row's entry. An object that holds no plain values has none."""
    if isinstance(entry, os.PathLike):
        yield os.fspath(entry)
    elif isinstance(entry, (str, bytes)):
        yield entry[:4096]
    elif isinstance(entry, SCALARS):
        yield entry
    elif hasattr(entry, "reshape") and hasattr(entry, "tolist"):
        flat = entry.reshape(-1)
        yield from leaves_of(flat[:: -(-len(flat) // _ELEMENTS) or 1].tolist(), depth)
    elif depth < 3 and isinstance(entry, (list, tuple, Mapping)):
        for part in islice(entry.values() if isinstance(entry, Mapping) else entry, _PARTS):
            yield from leaves_of(part, depth + 1)
    elif depth < 3 and hasattr(entry, "__dataclass_fields__"):
        yield from leaves_of(attributes_of(entry), depth)


def order_of(dataset: object, first: int | None = None) -> str:
    """A name for which rows it has, in which order, whatever it makes of them and wherever its files are mounted."""
    length, columns, is_seen = first or length_of(dataset), set(), False
    for column in insides_of(dataset, first).columns:
        if not any(entry is None for entry in column):  # else it may be a memo, which one process has filled
            entries = [list(leaves_of(entry)) for entry in column]
            leaves = [leaf for entry in entries for leaf in entry]
            columns.add(hashed(ascii([_from_anywhere(leaf) if isinstance(leaf, str) else leaf for leaf in leaves])))
            is_seen = is_seen or _tells_rows_apart(entries, length)
    name = hashed(ascii([length, sorted(columns) or type(dataset).__name__]))
    return name if is_seen else UNSEEN + name


def _tells_rows_apart(entries: list[list[object]], length: int) -> bool:
    """Labels and indices do not: two lists of files in different orders may have the same."""
    are_small = all(isinstance(leaf, int) and leaf < length for entry in entries for leaf in entry)
    return not are_small and len(set(map(ascii, entries))) > 0.9 * len(entries)


def _from_anywhere(text: str) -> str:
    return text.rpartition("/")[2] if "/" in text and " " not in text.rpartition("/")[2] else text
