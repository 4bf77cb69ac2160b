"""One pass over some rows, which cuts them into blocks and takes a checksum of each."""

from __future__ import annotations

import math
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from featcache.format import document, forms
from featcache.inputs.rows.formats.reader import Mark, RowReader, Unreadable, checksum_of

MOST_ROWS = 8192  # of a block
_MOST_BYTES = 16 << 20
_FACTS = {"stamp": str, "header": str, "columns": forms.maybe([str]), "content": str, "damage": str}


class Cutting(NamedTuple):
    """Where blocks end. It follows from the rows before alone, so that rows which are added move no boundary.

    Blocks grow with the row's number: the first are single rows, and each is a small part of the whole.
    """

    earlier: Mapping[str, int]  # the sizes of the inputs of the cache's plan, by name. Those blocks stay as they are.
    growth: float  # a block's rows, for each row before it

    def size_at(self, prefix: str, start: int) -> tuple[int, float]:
        """In rows, and in bytes."""
        known = self.earlier.get(f"{prefix}{start}", 0)
        if 0 < known <= MOST_ROWS:
            return known, math.inf
        return max(1, min(int(start * self.growth), MOST_ROWS)), _MOST_BYTES


class ScannedBlock(NamedTuple):
    start: int
    size: int
    offset: int
    line: int
    checksum: int

    @property
    def mark(self) -> Mark:
        return Mark(self.offset, self.line)


class Scan(NamedTuple):
    table: NDArray[np.int64]  # a row for each ScannedBlock
    header: str = ""  # the reader's,
    columns: Any = None  # and its columns, as a list of text
    content: str = ""  # a digest of all rows, wherever blocks are cut
    damage: str = ""  # what is wrong after the last block

    @classmethod
    def of_damage(cls, damage: Unreadable) -> Scan:
        return cls(table_of([]), damage=str(damage))

    @property
    def blocks(self) -> list[ScannedBlock]:
        return list(map(ScannedBlock._make, self.table.tolist()))

    @property
    def rows(self) -> int:
        return int(self.table[:, ScannedBlock._fields.index("size")].sum())

    def follows(self, cutting: Cutting, prefix: str) -> bool:
        """Whether it has the blocks of the cache's plan. The last may be shorter."""
        sizes = [(block.size, cutting.earlier.get(f"{prefix}{block.start}", block.size)) for block in self.blocks]
        return all(own == known for own, known in sizes[:-1]) and all(own <= known for own, known in sizes[-1:])

    def dump(self, stamp: str) -> bytes:
        facts = {name: getattr(self, name) for name in _FACTS if name != "stamp"}
        return document.dump(facts | {"stamp": stamp}, {"table": self.table})

    @classmethod
    def load(cls, data: bytes, stamp: str) -> Scan | None:
        """None where it was made under another stamp."""
        table_form = forms.column("int64", None, len(ScannedBlock._fields))
        facts, columns = document.load(data, _FACTS, {"table": table_form})
        return cls(columns["table"], **facts) if facts.pop("stamp") == stamp else None


def table_of(blocks: list[ScannedBlock]) -> NDArray[np.int64]:
    return np.array(blocks, np.int64).reshape(-1, len(ScannedBlock._fields))


def scan_rows(reader: RowReader[Any], cutting: Cutting, prefix: str = "") -> Scan:
    blocks = []
    running: list[int] = []  # each lane's checksum so far
    start = 0
    while not reader.damage:
        mark = reader.tell()
        taken = reader.take(*cutting.size_at(prefix, start))
        if not len(taken):
            break
        lanes = reader.lanes(taken)
        blocks.append(ScannedBlock(start, len(taken), *mark, checksum_of(lanes)))
        running = [crc32c(lane or b"", before or 0) for lane, before in zip_longest(lanes, running)]
        start += len(taken)
    if reader.damage and reader.damage.spoils_all:
        return Scan.of_damage(reader.damage)
    columns = None if reader.columns is None else list(map(str, reader.columns))
    content = document.digest(reader.header, start, running)
    return Scan(table_of(blocks), reader.header, columns, content, str(reader.damage or ""))
