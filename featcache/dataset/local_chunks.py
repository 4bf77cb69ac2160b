"""Chunks from a local disk: one read each, through a bounded set of open files."""

from __future__ import annotations

import os
import struct

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from featcache.format.chunk_file import ENTRY, RESIDUE, ChunkFile, Damage, parse_index
from featcache.storage import Store
from featcache.storage.descriptors import Descriptor, Holder, read_at, read_into
from featcache.storage.local import explain

_entry = struct.Struct("<qq").unpack


class LocalFile(Holder):
    """One chunk file. Its index is checked once and then left to the page cache, which all workers share."""

    __slots__ = ("_index_start", "_path", "_stride", "file")

    def __init__(self, store: Store, file: ChunkFile) -> None:
        super().__init__()
        self.file = file
        self._path = store.where(file.path)
        self._index_start = file.index_start
        self._stride: int | None = None  # the chunks' common length, or 0 where they differ

    def read(self, row: int) -> NDArray[np.uint8]:
        """A chunk, writable, with its checksum verified and still attached."""
        try:
            descriptor = self.descriptor or self._open()
            length = self._stride
            if length:
                offset = row * length
            else:
                offset, length = _entry(read_at(descriptor.number, ENTRY, self._index_start + row * ENTRY))
                if not 0 <= length <= self._index_start:
                    raise Damage("has a damaged chunk index")
            chunk = np.empty(length, np.uint8)
            if read_into(descriptor.number, (chunk,), offset) != length:
                raise Damage("is cut off")
            if crc32c(chunk) != RESIDUE:  # type: ignore[arg-type]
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

    def _open(self) -> Descriptor:
        descriptor = Descriptor(self._path)
        if self._stride is None:
            if os.fstat(descriptor.number).st_size < self.file.size:
                raise Damage("is cut off")
            tail = read_at(descriptor.number, self.file.size - self._index_start, self._index_start)
            offsets, lengths = parse_index(self.file, tail).T
            even = (lengths == lengths[0]).all() and (offsets == np.arange(len(offsets)) * lengths[0]).all()
            self._stride = int(lengths[0]) if even else 0
        return self.hold(descriptor)
