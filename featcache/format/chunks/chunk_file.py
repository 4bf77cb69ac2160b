"""The one file of an array in a shard: a chunk per sample, then Zarr's index of them. Each part ends in its crc32c."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

CHECKSUM = 4  # bytes
ENTRY = 16  # bytes of index for each chunk: its offset and its length
RESIDUE = 0x48674BC7  # the crc32c of any bytes followed by their own crc32c, so checking needs no slice


class ChunkFile(NamedTuple):
    path: str  # within the cache
    size: int
    rows: int

    @property
    def index_start(self) -> int:
        return self.size - self.rows * ENTRY - CHECKSUM


class Damage(Exception):
    """Bytes that are not what was written. Whoever knows which sample they hold makes it a CorruptError."""

    def __init__(self, problem: str, file: ChunkFile | None = None, row: int | None = None) -> None:
        super().__init__(problem)
        self.file, self.row = file, row


def checksum(buffer: Any) -> bytes:
    return crc32c(buffer).to_bytes(CHECKSUM, "little")


def intact(buffer: Any) -> bool:
    return crc32c(buffer) == RESIDUE


def make_index(lengths: Any) -> bytes:
    index = np.empty((len(lengths), 2), "<u8")
    index[:, 1] = lengths
    index[:, 0] = np.cumsum(index[:, 1]) - index[:, 1]
    return index.tobytes() + checksum(index.tobytes())


def parse_index(file: ChunkFile, buffer: Any) -> NDArray[np.int64]:
    """The chunks' (offset, length), shape (rows, 2), from a file's bytes from `index_start` on."""
    if len(buffer) != file.rows * ENTRY + CHECKSUM:
        raise Damage("is cut off", file)
    index = np.frombuffer(buffer, "<i8", file.rows * 2).reshape(-1, 2)
    if not intact(buffer) or index.min() < 0 or max(index.max(), (index[:, 0] + index[:, 1]).max()) > file.index_start:
        raise Damage("has a damaged chunk index", file)
    return index
