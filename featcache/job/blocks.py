"""Rows, as a job meets them. A plan's input is a block of rows, and the job is given each row on its own."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, Protocol

Tags = dict[str, Any]
KeyedRow = tuple[str, Tags, object]  # a row's key, the tags that it brings, and the row or what stands for it
NO_TAGS: Tags = {}
_UNREAD = object()
_IMMUTABLE = frozenset({type(None), bool, int, float, str, bytes})
# What is deeper or larger is more likely shared by many rows than a part of one.
_DEEPEST = 6
_MOST_PARTS = 1 << 16
_MOST_BYTES = 16 << 20


class MapStyleDataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Skipped(NamedTuple):
    """The data of a sample in whose place `samples` gave a Skip, or a row that is none, such as a comment."""

    reason: str


class Deferred:
    """A row that is read only when it is computed. So listing it costs nothing, and what goes wrong is its own."""

    __slots__ = ("_read", "_row", "error")

    def __init__(self, read: Callable[[], object] | None, error: BaseException | None = None) -> None:
        self._read = read
        self._row: object = _UNREAD
        self.error = error

    @classmethod
    def failing(cls, error: BaseException) -> Deferred:
        return cls(None, error)

    def row(self) -> object:
        if self.error is not None:
            raise self.error
        if self._read and self._row is _UNREAD:
            self._row = self._read()
        return self._row

    def unread(self) -> Deferred:
        return Deferred(self._read, self.error)


def at_hand(data: object) -> object:
    return data.row() if type(data) is Deferred else data


def all_at_hand(items: list[object]) -> list[object]:
    """One that cannot be read stays a Deferred, which fails."""
    if Deferred not in set(map(type, items)):
        return items
    rows = []
    for item in items:
        try:
            rows.append(at_hand(item))
        except Exception as error:
            rows.append(Deferred.failing(error))
    return rows


def fresh_copies(rows: list[Any]) -> list[Any]:
    """Copies that a job may change freely. Containers and arrays are copied, and other objects are shared."""
    kinds = set(map(type, rows))
    if kinds <= _IMMUTABLE:
        return rows.copy()
    if kinds == {dict} and _IMMUTABLE.issuperset(map(type, chain.from_iterable(map(dict.values, rows)))):
        return list(map(dict.copy, rows))
    return [_fresh(row, 0) for row in rows]


def _fresh(value: object, depth: int) -> object:
    if type(value) in _IMMUTABLE or depth > _DEEPEST:
        return value
    if isinstance(value, (dict, list, tuple)) and len(value) <= _MOST_PARTS:
        parts = list(value.values() if isinstance(value, dict) else value)
        if not _IMMUTABLE.issuperset(map(type, parts)):
            parts = [_fresh(part, depth + 1) for part in parts]
        if isinstance(value, dict):
            made = copy.copy(value)
            dict.update(made, zip(value, parts))
            return made
        return type(value)(parts) if type(value) in (list, tuple) else getattr(value, "_make", lambda _: value)(parts)
    is_array = type(value).__module__ in ("numpy", "torch") and 0 < getattr(value, "nbytes", 0) <= _MOST_BYTES
    return getattr(value, "clone", getattr(value, "copy", lambda: value))() if is_array else value


class RowBlock(ABC):
    """Some consecutive rows. It is sent to a worker, which reads them."""

    __slots__ = ()
    count: int

    @abstractmethod
    def rows(self, dataset: MapStyleDataset | None) -> Iterator[KeyedRow]:
        """`dataset` is the one that the rows are of, if any. It travels to the workers once, and not in each block."""


class RowInputs:
    """What `fc.rows` gives. A build knows it by this class, and imports the readers of rows only then."""

    words: Sequence[str]  # the paths and URLs that it was given
