"""The one file of an array in a shard: a chunk per sample, then Zarr's index of them. Each part ends in its crc32c."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Union

import numpy as np
from crc32c import crc32c as _crc32c
from numpy.typing import NDArray

# As it is read, with its checksum. Writable unless it is compressed.
Chunk = Union[bytes, bytearray, NDArray[np.uint8]]
Buffer = Union[bytes, bytearray, memoryview, NDArray[np.generic]]

# Before Python 3.12, numpy's types do not say that an array is a buffer.
crc32c: Callable[[Buffer], int] = _crc32c  # type: ignore[assignment, unused-ignore]
view_of: Callable[[Buffer], memoryview] = memoryview  # type: ignore[assignment, unused-ignore]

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
        self.file = file
        self.row = row


def checksum(buffer: Buffer) -> bytes:
    return crc32c(buffer).to_bytes(CHECKSUM, "little")


def intact(buffer: Buffer) -> bool:
    return crc32c(buffer) == RESIDUE


def make_index(lengths: Sequence[int] | NDArray[np.int64]) -> bytes:
    index = np.empty((len(lengths), 2), "<u8")
    index[:, 1] = lengths
    index[:, 0] = np.cumsum(index[:, 1]) - index[:, 1]
    return index.tobytes() + checksum(index.tobytes())


def _lies_within(index: NDArray[np.int64], end: int) -> bool:
    offsets, lengths = index.T
    # Each number is checked too, since a sum may overflow.
    return bool(index.min() >= 0 and index.max() <= end and (offsets + lengths).max() <= end)


def parse_index(file: ChunkFile, buffer: Buffer) -> NDArray[np.int64]:
    """The chunks' (offset, length), shape (rows, 2), from a file's bytes from `index_start` on."""
    if len(buffer) != file.rows * ENTRY + CHECKSUM:
        raise Damage("is cut off", file)
    index = np.frombuffer(buffer, "<i8", file.rows * 2).reshape(-1, 2)
    if not intact(buffer) or not _lies_within(index, file.index_start):
        raise Damage("has a damaged chunk index", file)
    return index
