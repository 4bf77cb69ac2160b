"""One array's files on a local disk: a read for each chunk, through a bounded set of open files.

A large cache has far more files than may be open, so most reads begin by opening one. All that is remembered of a
closed file is one byte, which says whether its index has been checked.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from featcache.format.chunks.chunk_file import (
    CHECKSUM,
    ENTRY,
    RESIDUE,
    Chunk,
    ChunkFile,
    Damage,
    checksum,
    crc32c,
    make_index,
)
from featcache.format.layout import SHARDS
from featcache.format.manifest import Footer
from featcache.format.shard import Array
from featcache.storage import Store
from featcache.storage.descriptors import Descriptor, keep_open, read_at, read_into
from featcache.storage.local import explain

_SMALL = 4096  # bytes, below which a bytearray is quicker to make than an array
_ID = 12  # bytes
_UNCHECKED, _REGULAR, _INDEXED = 0, 1, 2  # A regular file's chunks are in order, and all of one length.
_entry = struct.Struct("<qq").unpack


def file_of(footer: Footer, shard: int, array: Array) -> ChunkFile:
    return dict(footer.files(shard))[array]


class _OpenFile(Descriptor):
    __slots__ = ("index", "index_start", "stride")

    stride: int  # the length of each chunk of a regular file, and else 0
    index_start: int
    index: memoryview | None  # offsets and lengths by turns, while the file stays open after its check


class LocalFiles:
    """`count` numbered files, for any number of threads. `extent` gives one's size in bytes and its rows.

    Chunks that a sample's arrays will be views of must be `writable`. Others are read sooner.
    """

    def __init__(
        self, count: int, path: Callable[[int], str], extent: Callable[[int], tuple[int, int]], *, writable: bool = True
    ) -> None:
        self._writable = writable
        self._path = path
        self._extent = extent
        self._states = bytearray(count)
        self._open: dict[int, _OpenFile] = {}

    @classmethod
    def of_array(cls, store: Store, footer: Footer, array: Array) -> LocalFiles:
        """Numbered as the shards are."""
        folder, name = store.where(SHARDS), array.file_name
        ids = np.ascontiguousarray(footer.shard_ids).reshape(-1).data
        places = [layout.index(array) if array in layout else -1 for layout in footer.layouts]
        sizes, layouts, rows = footer.shard_sizes.item, footer.shard_layouts.item, footer.shard_rows.item

        def path(shard: int) -> str:
            return f"{folder}/{ids[shard * _ID : (shard + 1) * _ID].hex()}/{name}"

        def extent(shard: int) -> tuple[int, int]:
            return sizes(shard, places[layouts(shard)]), rows(shard)

        return cls(len(footer.shard_ids), path, extent, writable=array.codec.name == "none")

    def read(self, shard: int, row: int) -> Chunk:
        """A chunk with its checksum verified and still attached."""
        try:
            file = self._open.get(shard) or self._open_file(shard)
            if length := file.stride:
                offset = row * length
            else:
                offset, length = _look_up(file, row)
            chunk: Chunk
            if self._writable:
                chunk = bytearray(length) if length < _SMALL else np.empty(length, np.uint8)
                found = read_into(file.number, (chunk,), offset)
            else:
                chunk = read_at(file.number, length, offset)
                found = len(chunk)
            if found != length:
                raise Damage("is cut off")
            if crc32c(chunk) != RESIDUE:
                raise Damage("fails its checksum")
            return chunk
        except Damage as damage:
            problem = str(damage)
        except struct.error:
            problem = "is cut off"
        except (FileNotFoundError, NotADirectoryError):
            problem = "is missing"
        except OSError as error:
            self._open.pop(shard, None)
            raise explain(error, self._path(shard)) from None
        self._open.pop(shard, None)  # the file may be restored before the next read
        raise Damage(problem)

    def read_table(self, shards: Sequence[int], rows: Sequence[int], size: int) -> NDArray[np.uint8] | None:
        """The verified content of small chunks, shape (n, size). None leaves them, and any fault, to `read`."""
        length = size + CHECKSUM
        if length >= _SMALL:
            return None
        opened = self._open.get
        try:
            chunks = [
                read_at(file.number, length, row * length)
                for shard, row in zip(shards, rows)
                for file in (opened(shard) or self._open_file(shard),)
                if file.stride == length
            ]
        except (OSError, Damage):
            return None
        data = b"".join(chunks)
        if len(data) != len(rows) * length or crc32c(data) != _residue_of_table(len(rows), size):
            return None
        return np.ndarray((len(rows), size), np.uint8, data, 0, (length, 1))

    def check(self, shard: int) -> None:
        """Open a file. Raises OSError, or Damage if its index is not sound."""
        self._open_file(shard)

    def announce(self, shard: int, row: int) -> None:
        """Have the system begin to read a chunk. Whatever is amiss, `read` will say."""
        try:
            file = self._open.get(shard) or self._open_file(shard)
            offset, length = (row * file.stride, file.stride) if file.stride else _look_up(file, row)
            os.posix_fadvise(file.number, offset, length, os.POSIX_FADV_WILLNEED)  # type: ignore[attr-defined, unused-ignore]
        except (Damage, OSError, struct.error):
            self._open.pop(shard, None)

    def _open_file(self, shard: int) -> _OpenFile:
        file = _OpenFile(self._path(shard))
        size, rows = self._extent(shard)
        file.index_start = size - rows * ENTRY - CHECKSUM
        file.index = None
        if self._states[shard] == _UNCHECKED:
            self._states[shard] = _check(file, rows)
        file.stride = file.index_start // rows if self._states[shard] == _REGULAR else 0
        self._open[shard] = file
        keep_open(partial(self._open.pop, shard, None))
        return file


def _check(file: _OpenFile, rows: int) -> int:
    """An index is checked once, and then left to the page cache. Returns the file's state."""
    length = rows * ENTRY + CHECKSUM
    tail = read_at(file.number, length, file.index_start) if file.index_start >= 0 else b""
    if len(tail) != length:
        raise Damage("is cut off")
    if crc32c(tail) != RESIDUE:
        raise Damage("has a damaged chunk index")
    stride, rest = divmod(file.index_start, rows)
    if not rest and tail[-CHECKSUM:] == _checksum_of_regular_index(rows, stride):
        return _REGULAR
    if file.index_start < 1 << 32:
        file.index = np.frombuffer(tail, "<i8", 2 * rows).astype(np.uint32).data
    return _INDEXED


def _look_up(file: _OpenFile, row: int) -> tuple[int, int]:
    """A chunk's offset and length."""
    if index := file.index:
        offset = index[2 * row]
        length = index[2 * row + 1]
    else:
        offset, length = _entry(read_at(file.number, ENTRY, file.index_start + row * ENTRY))
    if offset < 0 or length < 0 or offset + length > file.index_start:
        raise Damage("has a damaged chunk index")
    return offset, length


@lru_cache(1024)
def _checksum_of_regular_index(rows: int, stride: int) -> bytes:
    return make_index(np.full(rows, stride))[-CHECKSUM:]


@lru_cache(1024)
def _residue_of_table(rows: int, size: int) -> int:
    """Sound chunks end to end have one checksum, whatever they hold, and any damaged one among them changes it."""
    return crc32c((bytes(size) + checksum(bytes(size))) * rows)
