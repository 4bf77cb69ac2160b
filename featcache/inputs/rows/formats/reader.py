"""What every reader of rows can do. A scan and a worker read with the same calls, and so see the same rows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence, Sized
from contextlib import contextmanager
from typing import Generic, NamedTuple, TypeVar, Union

from crc32c import crc32c

Lane = Union[bytes, memoryview]
Taken = TypeVar("Taken", bound=Sized)


class Mark(NamedTuple):
    """A place between two rows."""

    offset: int  # in bytes or in rows, as suits the reader
    line: int = 0  # the lines before it, for messages


class Unreadable(Exception):
    """The rest of a file cannot be read. In a message, the text follows the file's name, as in "is cut off"."""

    def __init__(self, problem: str, *, spoils_all: bool = False) -> None:
        super().__init__(problem)
        self.spoils_all = spoils_all  # whether the rows before may be garbled too


class RowReader(ABC, Generic[Taken]):
    header = ""  # all that its rows depend on beside their own content, such as the columns' names
    columns: Sequence[str] | None = None  # where all rows have the same
    damage: Unreadable | None = None  # which has ended the reading

    @abstractmethod
    def tell(self) -> Mark: ...

    @abstractmethod
    def seek(self, mark: Mark) -> None: ...

    @abstractmethod
    def take(self, count: int, most_bytes: float) -> Taken:
        """The next rows, unparsed: fewer at the end or at damage, or once they have about `most_bytes`."""

    @abstractmethod
    def lanes(self, taken: Taken) -> list[Lane]:
        """The rows' content as byte strings, to checksum. Each lane is the same bytes wherever blocks are cut."""

    @abstractmethod
    def rows(self, taken: Taken) -> Iterator[object]:
        """As the job gets them. A bad one is a Deferred that fails."""

    @contextmanager
    def noting_damage(self) -> Iterator[None]:
        try:
            yield
        except Unreadable as damage:
            self.damage = damage


def checksum_of(lanes: Sequence[Lane]) -> int:
    return crc32c(ascii([(len(lane), crc32c(lane)) for lane in lanes]).encode())
