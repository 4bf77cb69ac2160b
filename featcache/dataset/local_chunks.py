"""Chunks from a local disk: one read each, through a bounded set of open files."""

from __future__ import annotations

import io
import os
import struct
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
from crc32c import crc32c
from numpy.typing import NDArray

from featcache.format.chunk_file import ENTRY, RESIDUE, ChunkFile, Damage, parse_index
from featcache.storage import Store
from featcache.storage.local import explain

MAX_OPEN_FILES = 128  # for the whole process, however many Datasets it has
_entry = struct.Struct("<qq").unpack


class _Descriptor:
    """Closes when the last reference goes, so eviction never closes a file under another thread's read."""

    __slots__ = ("number",)

    def __init__(self, path: str) -> None:
        self.number = -1
        self.number = os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))

    def __del__(self, close: Any = os.close) -> None:
        if self.number >= 0:
            close(self.number)


_open_files: OrderedDict[LocalFile, None] = OrderedDict()
_seek_lock = threading.Lock()


def _seek_and_read_into(descriptor: int, buffers: Sequence[Any], offset: int) -> int:
    with _seek_lock, io.FileIO(descriptor, closefd=False) as file:
        file.seek(offset)
        return file.readinto(buffers[0]) or 0


def _seek_and_read(descriptor: int, length: int, offset: int) -> bytes:
    buffer = bytearray(length)
    return bytes(buffer[: _seek_and_read_into(descriptor, [buffer], offset)])


_read_into = getattr(os, "preadv", _seek_and_read_into)
_read = getattr(os, "pread", _seek_and_read)


class LocalFile:
    """One chunk file. Its index is checked once and then left to the page cache, which all workers share."""

    __slots__ = ("_descriptor", "_index_start", "_path", "_stride", "file")

    def __init__(self, store: Store, file: ChunkFile) -> None:
        self.file = file
        self._path = store.where(file.path)
        self._index_start = file.index_start
        self._descriptor: _Descriptor | None = None
        self._stride: int | None = None  # the chunks' common length, or 0 where they differ

    def read(self, row: int) -> NDArray[np.uint8]:
        """A chunk, writable, with its checksum verified and still attached."""
        try:
            descriptor = self._descriptor or self._open()
            length = self._stride
            if length:
                offset = row * length
            else:
                offset, length = _entry(_read(descriptor.number, ENTRY, self._index_start + row * ENTRY))
                if not 0 <= length <= self._index_start:
                    raise Damage("has a damaged chunk index")
            chunk = np.empty(length, np.uint8)
            if _read_into(descriptor.number, (chunk,), offset) != length:
                raise Damage("is cut off")
            if crc32c(chunk) != RESIDUE:  # type: ignore[arg-type]
                raise Damage("fails its checksum")
            return chunk
        except Damage as damage:
            problem = str(damage)
        except struct.error:
            problem = "is cut off"
        except FileNotFoundError:
            problem = "is missing"
        except OSError as error:
            self._descriptor = None
            raise explain(error, self._path) from None
        self._descriptor = None  # the file may be restored before the next read
        raise Damage(problem, self.file, row)

    def _open(self) -> _Descriptor:
        descriptor = _Descriptor(self._path)
        if self._stride is None:
            tail = _read(descriptor.number, self.file.size - self._index_start, self._index_start)
            offsets, lengths = parse_index(self.file, tail).T
            even = (lengths == lengths[0]).all() and (offsets == np.arange(len(offsets)) * lengths[0]).all()
            self._stride = int(lengths[0]) if even else 0
        self._descriptor = descriptor
        _open_files[self] = None
        while len(_open_files) > MAX_OPEN_FILES:
            _open_files.popitem(last=False)[0]._descriptor = None
        return descriptor
