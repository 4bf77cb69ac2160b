"""Rows, as a job meets them. A plan's input is a block of rows, and the job is given each row on its own."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

Tags = dict[str, Any]
KeyedRow = tuple[str, Tags, object]  # a row's key, the tags that it brings, and the row or what stands for it
NO_TAGS: Tags = {}


class MapStyleDataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Skipped(NamedTuple):
    """The data of a sample in whose place `samples` gave a Skip, or a row that is none, such as a comment."""

    reason: str


class Deferred:
    """A row that is read only when it is computed. So listing it costs nothing, and what goes wrong is its own."""

    __slots__ = ("_read", "_row")

    def __init__(self, read: Callable[[], object]) -> None:
        self._read: Callable[[], object] | None = read
        self._row: object = None

    @classmethod
    def failing(cls, error: BaseException) -> Deferred:
        def fail() -> NoReturn:
            raise error

        return cls(fail)

    def row(self) -> object:
        if self._read:
            self._row = self._read()
            self._read = None
        return self._row


def at_hand(data: object) -> object:
    return data.row() if type(data) is Deferred else data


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
