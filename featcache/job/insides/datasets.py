"""What a map-style dataset's attributes tell of its rows."""

from __future__ import annotations

import dis
import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import FunctionType
from typing import Any, NamedTuple

from featcache.job.describe.objects import SCALARS, attributes_of, is_code, is_plumbing, package_of

SPREAD = 1000  # rows that are looked at
_DEPTH = 6
_PARTS = 64  # of a container that is looked into, as a list of datasets is
_ELEMENTS = 16  # of one row's array
_SMALL_CELL = 1000  # characters, as an image's path has, and not its bytes
_BY_POSITION = {"iloc", "iat", "values", "to_numpy", "tolist", "index"}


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


def _takes_known_rows(value: Any) -> bool:
    return is_dataset(value) and value.__getitem__.__qualname__ in ("Subset.__getitem__", "ConcatDataset.__getitem__")


def holds_datasets(value: object) -> bool:
    return isinstance(value, (list, tuple)) and 0 < len(value) <= _PARTS and all(map(is_dataset, value))


class Column(NamedTuple):
    """A value that has an entry for every row."""

    name: str  # as the dataset's code would write it
    entries: list[object]  # some of them, spread evenly
    part: tuple[int, ...]  # in a concatenation, the place of the dataset that holds it
    whole: Any


class Insides(NamedTuple):
    columns: list[Column]
    texts: list[str]  # the other text
    parts: list[object]  # the datasets that it puts end to end
    tables: dict[str, Any]  # by name, the dicts and other pandas tables, in which it may look a row up
    views: dict[str, Any]  # by name, its Subsets and ConcatDatasets, the outermost first
    length: int


def insides_of(dataset: object, first: int | None = None) -> Insides:
    """With `first`, as if it had only so many rows."""
    length = length_of(dataset)
    found = Insides([], [], [], {}, {}, length)
    seen: set[int] = set()
    owners: list[type] = []  # of the datasets that were entered

    def visit(name: str, value: Any, lengths: frozenset[int], part: tuple[int, ...], depth: int) -> None:
        if isinstance(value, (str, os.PathLike)):
            found.texts.append(str(value))
        if isinstance(value, (*SCALARS, os.PathLike)) or id(value) in seen or depth > _DEPTH:
            return
        seen.add(id(value))
        with suppress(Exception):  # any object may resist, and then tells nothing
            if is_code(value) or is_plumbing(value):
                return
            if holds_datasets(value):
                found.parts.extend(value)
                for place, each in enumerate(value):
                    visit(f"{name}[{place}]", each, lengths, (*part, place), depth + 1)
                return
            if _is_column(value) and (not depth or len(value) in lengths):
                end = first if first and len(value) == length else len(value)
                value = _in_order_of_use(value, owners[-1]) if owners else value
                found.columns.append(Column(name, spread(value, end), part, value))
                return
            if isinstance(value, dict) or (package_of(value) == "pandas" and hasattr(value, "loc")):
                found.tables[name] = value
            if _takes_known_rows(value):
                found.views[name] = value
            if _is_indexed(value):  # it may wrap a longer one
                lengths |= {length_of(value)}
                owners.append(type(value))
            for inner, each in _members(name, value):
                visit(inner, each, lengths, part, depth + 1)
            # These come last, so that one which resists hides no attribute.
            for outer, each in _used_from_outside(type(value)) if _is_indexed(value) else ():
                if isinstance(each, dict):  # its other entries, as in a configuration, may be no concern of the dataset
                    found.tables[outer] = each
                elif isinstance(each, (str, os.PathLike)) or (not is_code(each) and _is_column(each)):
                    visit(outer, each, lengths, part, depth + 1)

    visit("dataset", dataset, frozenset(), (), 0)
    return found


def _in_order_of_use(column: Any, owner: type) -> Any:
    """A pandas table that was shuffled keeps its index, by which `df.loc[i]` and `df.file[i]` find the old order."""
    index = getattr(column, "index", None) if package_of(column) == "pandas" else None
    if index is None or index.dtype.kind not in "iu" or index.is_monotonic_increasing:
        return column
    methods = [method for _, method in inspect.getmembers(owner, inspect.isfunction)]
    used = {name for method in methods if method.__name__ != "__init__" for name in method.__code__.co_names}
    has_all_rows = (index.min(), index.max()) == (0, len(index) - 1) and index.is_unique
    return column.sort_index() if has_all_rows and not used & _BY_POSITION else column


def _is_indexed(value: object) -> bool:
    return hasattr(value, "__getitem__") and hasattr(value, "__len__") and not isinstance(value, (dict, list, tuple))


def _members(name: str, value: object) -> list[tuple[str, object]]:
    if isinstance(value, (dict, list, tuple)):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{name}[{key!r}]", each) for key, each in islice(pairs, _PARTS)]
    return [(f"{name}.{attribute}", each) for attribute, each in sorted(attributes_of(value).items())]


def _used_from_outside(cls: type) -> Iterator[tuple[str, object]]:
    """The globals, class attributes and enclosing variables that its `__len__` and `__getitem__` name."""
    for name in ("__len__", "__getitem__"):
        function = inspect.unwrap(getattr(cls, name))
        if not isinstance(function, FunctionType):
            continue
        for step in dis.get_instructions(function):
            if step.opname == "LOAD_GLOBAL":
                yield step.argval, function.__globals__.get(step.argval)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                yield f"{cls.__name__}.{step.argval}", inspect.getattr_static(cls, step.argval, None)
        for used, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            with suppress(ValueError):  # it is empty
                yield used, cell.cell_contents


def _is_column(value: object) -> bool:
    is_table = package_of(value) in ("pandas", "pyarrow", "polars") and hasattr(value, "__len__")
    is_array = hasattr(value, "__array__") and len(getattr(value, "shape", ())) > 0 and not hasattr(value, "chunks")
    return isinstance(value, (list, tuple, range)) or is_table or is_array or _is_hugging_faces(value)


def _is_hugging_faces(value: object) -> bool:
    return package_of(value) == "datasets" and hasattr(value, "_fingerprint")


def spread(column: Any, end: int) -> list[object]:
    step = max(1, -(-end // SPREAD))
    if _is_hugging_faces(column):
        # Its rows may be whole images, and it reads a few at a time slowly.
        return list(column.with_format("arrow")[: end : -(-end // _PARTS)].to_pylist())
    return _entries(column, slice(0, end, step))


def with_all_texts(column: Column) -> list[object]:
    """Its entries. Of a Hugging Face dataset, which gave only a few, as many as of any other, if they are small."""
    whole = column.whole
    if not (_is_hugging_faces(whole) and column.entries):
        return column.entries
    first: Any = column.entries[0]
    names = [name for name, cell in first.items() if len(repr(cell)) < _SMALL_CELL]
    if not names:
        return column.entries
    return list(whole.select_columns(names).with_format("arrow")[:: -(-len(whole) // SPREAD)].to_pylist())


def entries_at(column: Any, rows: list[int]) -> list[object]:
    if _is_hugging_faces(column):
        return []
    if len(rows) <= SPREAD:
        return [_entries(column, slice(row, row + 1))[0] for row in rows]
    return list(map(_entries(column, slice(max(rows) + 1)).__getitem__, rows))


def _entries(column: Any, rows: slice) -> list[object]:
    if package_of(column) == "pandas":
        return list(getattr(column, "iloc", column)[rows].to_numpy().tolist())
    some = column[rows]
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
