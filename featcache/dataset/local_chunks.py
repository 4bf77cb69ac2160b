"""Chunks from a local disk: one read each, through a bounded set of open files."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from featcache.dataset import cold
from featcache.format.chunks.chunk_file import CHECKSUM, ENTRY, RESIDUE, Chunk, ChunkFile, Damage, crc32c, parse_index
from featcache.storage import Store
from featcache.storage.descriptors import Descriptor, Holder, read_at, read_into
from featcache.storage.local import explain

_SMALL = 4096  # bytes, below which a bytearray is quicker to make than an array
_entry = struct.Struct("<qq").unpack


class LocalFile(Holder):
    """One chunk file. Its index is checked once, kept while it stays open, and then left to the page cache."""

    __slots__ = ("_index_start", "_path", "file", "stride")

    def __init__(self, store: Store, file: ChunkFile) -> None:
        super().__init__()
        self.file = file
        self._path = store.where(file.path)
        self._index_start = file.index_start
        self.stride: int | None = None  # the chunks' common length, or 0 where they differ

    def read(self, row: int) -> Chunk:
        """A chunk, writable, with its checksum verified and still attached."""
        try:
            descriptor = self.descriptor or self.open()
            length = self.stride
            if length:
                offset = row * length
            elif bounds := descriptor.bounds:
                offset = bounds[row]
                length = bounds[row + 1] - offset
            else:
                offset, length = self._from_index(descriptor, row)
            chunk = bytearray(length) if length < _SMALL else np.empty(length, np.uint8)
            if read_into(descriptor.number, (chunk,), offset) != length:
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
            self.descriptor = None
            raise explain(error, self._path) from None
        self.descriptor = None  # the file may be restored before the next read
        raise Damage(problem, self.file, row)

    def _from_index(self, descriptor: Descriptor, row: int) -> tuple[int, int]:
        offset, length = _entry(read_at(descriptor.number, ENTRY, self._index_start + row * ENTRY))
        if not 0 <= length <= self._index_start:
            raise Damage("has a damaged chunk index")
        return offset, length

    def announce(self, row: int) -> None:
        """Have the system begin to read a chunk. Whatever is amiss, `read` will say."""
        try:
            descriptor = self.descriptor or self.open()
            if self.stride:
                offset, length = row * self.stride, self.stride
            elif bounds := descriptor.bounds:
                offset, length = bounds[row], bounds[row + 1] - bounds[row]
            else:
                offset, length = self._from_index(descriptor, row)
            cold.announce(descriptor.number, offset, length)
        except (Damage, OSError, OverflowError, struct.error):
            self.descriptor = None

    def open(self) -> Descriptor:
        descriptor = Descriptor(self._path)
        if self.stride is None:
            if os.fstat(descriptor.number).st_size < self.file.size:
                raise Damage("is cut off")
            tail = read_at(descriptor.number, self.file.size - self._index_start, self._index_start)
            offsets, lengths = parse_index(self.file, tail).T
            bounds = np.append(0, np.cumsum(lengths))
            in_order = (offsets == bounds[:-1]).all()
            all_alike = in_order and (lengths == lengths[0]).all()
            self.stride = int(lengths[0]) if all_alike else 0
            if in_order and not self.stride and bounds[-1] < 1 << 32:
                descriptor.bounds = bounds.astype(np.uint32).data
        return self.hold(descriptor)


def read_table(files: Sequence[LocalFile], rows: Sequence[int], size: int) -> NDArray[np.uint8] | None:
    """Verified chunks of `size` bytes each, shape (n, size). None if anything is amiss: `read` then says what."""
    length = size + CHECKSUM
    try:
        chunks = [
            read_at(descriptor.number, length, row * length)
            for file, row in zip(files, rows)
            for descriptor in (file.descriptor or file.open(),)
            if file.stride == length
        ]
    except (OSError, Damage):
        return None
    data = b"".join(chunks)
    if len(data) != len(rows) * length or set(map(crc32c, chunks)) != {RESIDUE}:
        return None
    return np.ndarray((len(rows), size), np.uint8, data, 0, (length, 1))
