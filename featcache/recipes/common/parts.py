"""Long files as several inputs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Generator, Iterator
from typing import Callable, Generic, TypeVar, Union

T = TypeVar("T")
Part = Union[str, tuple[str, int]]  # a whole file, or a file and the number of one of its parts


class Parts(Generic[T]):
    """Cuts the entries of a long file into inputs of `size` entries, which spread over nodes and workers.

    A gzipped file cannot be entered in the middle. So a worker keeps its place between two parts,
    and passes through the file once, however many of them it is given.
    """

    def __init__(self, entries: Callable[[str], Generator[T, None, None]], size: int) -> None:
        self.entries = entries
        self.size = size
        self.path = ""  # of the file that `stream` reads
        self.position = 0  # how many entries it has given
        self.stream: Iterator[T] = iter(())

    def inputs(self, path: str) -> list[Part]:
        """The path of a short file, or a `(path, part)` for each part of a long one."""
        count = math.ceil(sum(1 for _ in self.entries(path)) / self.size)
        return [(path, part) for part in range(count)] if count > 1 else [path]

    def read(self, item: Part) -> Iterator[T]:
        """The entries of one of the `inputs`."""
        if isinstance(item, str):
            return self.entries(item)
        path, part = item
        start = part * self.size
        if path != self.path or start < self.position:
            self.stream = self.entries(path)
            self.position = 0
        self.path = ""  # after an error the stream is spent, and the next part must start again
        skipped = start - self.position
        found = list(itertools.islice(self.stream, skipped, skipped + self.size))
        self.path = path
        self.position = start + self.size
        return iter(found)
