"""Reading an input where it lies, from a job's code. A URL is read through a Store, which retries and hides secrets."""

from __future__ import annotations

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

from featcache.errors import Error, StorageError
from featcache.inputs.content import read_content, save_content
from featcache.inputs.download import options_in_force
from featcache.storage import FileInfo, Store, open_store

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_BLOCK = 4 << 20  # bytes of a large file that one request asks for


def is_url(path: str) -> bool:
    """Unlike `is_remote`, this takes in `file://`, as a manifest may spell its sources."""
    return "://" in path


def store_at(url: str) -> Store:
    """The file or folder at a URL, with the storage options of the build that is running."""
    return open_store(url, options_in_force(url))


def read_bytes(path: str) -> bytes:
    """All of a local file or a URL. A missing one raises FileNotFoundError."""
    if is_url(path):
        return read_content(store_at(path))
    with open(path, "rb", buffering=0) as file:
        return file.readall()


@contextmanager
def open_bytes(path: str) -> Iterator[BinaryIO]:
    """A local file or a URL, to read and seek in. Of a large remote file, only the blocks that are read travel."""
    if not is_url(path):
        with open(path, "rb") as file:
            yield file
        return
    store = store_at(path)
    info = store.stat("")
    if info.size <= _BLOCK:
        yield io.BytesIO(read_content(store))
        return
    if info.is_encoded:  # it cannot be entered in the middle
        with tempfile.TemporaryFile() as copy:
            save_content(store, "", copy)
            copy.seek(0)
            yield copy
        return
    blocks = _RemoteFile(store, info)
    try:
        with io.BufferedReader(blocks) as buffered:
            yield buffered
    finally:
        # A C library that reads through Python, as libsndfile does, takes an exception for the end of the file.
        if blocks.fault:
            raise blocks.fault from None


class _RemoteFile(io.RawIOBase):
    """One version of a remote file. It keeps the block that it fetched last."""

    def __init__(self, store: Store, info: FileInfo) -> None:
        self.fault: Exception | None = None  # of a read that failed
        self._store = store
        self._info = info
        self._position = 0
        self._block = b""
        self._block_start = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._info.size}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def readinto(self, buffer: WriteableBuffer) -> int:
        if self._position >= self._info.size:
            return 0
        if not 0 <= self._position - self._block_start < len(self._block):
            try:
                self._fetch(self._position)
            except (Error, FileNotFoundError) as error:
                self.fault = error
                raise
        target = memoryview(buffer).cast("B")
        offset = self._position - self._block_start
        data = self._block[offset : offset + len(target)]
        target[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, start: int) -> None:
        end = min(start + _BLOCK, self._info.size)
        # The last block is asked for with no end, so that a file that is longer than it was listed shows.
        block = self._store.read("", start, end if end < self._info.size else None)
        # Blocks of two versions would make a file that never was.
        if len(block) != end - start or self._store.stat("").change_token != self._info.change_token:
            raise StorageError(f"{self._store.url} changed while it was being read. Run the build again.")
        self._block = block
        self._block_start = start
